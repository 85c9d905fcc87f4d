"""The layers of Llama's family, on the model's own weights, in as few operations as will do."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from agl_engine_torch._attention import Attend, UnsupportedError
from agl_engine_torch._elementwise import Elementwise
from agl_engine_torch._kernels import Style
from agl_engine_torch._linear import Projection, Switch, is_plain

_FAMILY = {"llama", "mistral", "qwen2", "qwen3", "granite", "granitemoehybrid"}


class Fused:
    """Sums and norms stay in float32, which keeps a bfloat16 sampler and trainer closer."""

    def __init__(self, body: Any, styles: dict[int, Style], switch: Switch) -> None:
        config = body.config
        if config.model_type not in _FAMILY or config.hidden_act != "silu":
            raise UnsupportedError(f"{config.model_type} has layers of another shape")
        if getattr(config, "num_local_experts", 0) or body.rotary_emb is None:
            raise UnsupportedError("it has experts, or no rotary positions")
        if any(isinstance(m, BaseTunerLayer) and "norm" in n for n, m in body.named_modules()):
            raise UnsupportedError("its norms have adapters")
        self.projections: list[Projection] = []
        self.elementwise = Elementwise()
        self._body, self._switch = body, switch
        self._layers = [
            _Layer(layer, index, styles[index], self._joined, self.elementwise)
            for index, layer in enumerate(body.layers)
        ]

    def __call__(
        self, x: Tensor, positions: Tensor, attend: Attend, wanted: Tensor | None, again: int
    ) -> Tensor:
        """`x` are embeddings. The first `again` layers run again in the backward pass."""
        body = self._body
        x = x.float() * getattr(body, "embedding_multiplier", 1)
        cos, sin = (each[0, :, None] for each in body.rotary_emb(x, positions[None]))
        first, second = sin.chunk(2, -1)
        turn = cos, torch.cat([-first, second], -1)
        for index, layer in enumerate(self._layers):
            run = (
                functools.partial(checkpoint, layer, use_reentrant=False)
                if index < again
                else layer
            )
            x = run(x, turn, attend, wanted if layer is self._layers[-1] else None)
        return self.elementwise.norm(x, body.norm.weight, body.norm.variance_epsilon)

    def _joined(self, layers: Sequence[Any]) -> Callable[[Tensor], Tensor]:
        if all(map(is_plain, layers)):
            self.projections.append(Projection(layers, self._switch))
            return self.projections[-1]
        return layers[0] if len(layers) == 1 else lambda x: torch.cat([f(x) for f in layers], -1)


class _Layer:
    def __init__(
        self, layer: Any, index: int, style: Style, joined: Any, elementwise: Elementwise
    ) -> None:
        attention = layer.self_attn
        self._index, self._style, self._elementwise = index, style, elementwise
        self._qkv = joined([attention.q_proj, attention.k_proj, attention.v_proj])
        self._out = joined([attention.o_proj])
        if hasattr(layer, "shared_mlp"):
            mlp = layer.shared_mlp
            self._up, self._down = joined([mlp.input_linear]), joined([mlp.output_linear])
        else:
            mlp = layer.mlp
            self._up, self._down = joined([mlp.gate_proj, mlp.up_proj]), joined([mlp.down_proj])
        config, self._width = attention.config, attention.head_dim
        self._heads = [config.num_attention_heads, *[config.num_key_value_heads] * 2]
        self._gain = getattr(layer, "residual_multiplier", 1)
        norms = [layer.input_layernorm, layer.post_attention_layernorm]
        norms += [
            getattr(attention, name) for name in ("q_norm", "k_norm") if hasattr(attention, name)
        ]
        self._first, self._second, *self._head_norms = (
            (norm.weight, norm.variance_epsilon) for norm in norms
        )

    def __call__(
        self, x: Tensor, turn: tuple[Tensor, Tensor], attend: Attend, wanted: Tensor | None
    ) -> Tensor:
        do, (queries, keys, _) = self._elementwise, self._heads
        heads = self._qkv(do.norm(x, *self._first)).view(x.shape[0], -1, self._width)
        turned, value = heads.split_with_sizes([queries + keys, keys], 1)
        if self._head_norms:
            pairs = zip(turned.split_with_sizes([queries, keys], 1), self._head_norms, strict=True)
            turned = torch.cat([do.norm(part, *norm).to(value.dtype) for part, norm in pairs], 1)
        query, key = do.rotate(turned, *turn).split_with_sizes([queries, keys], 1)
        attended = attend(self._index, query, key, value, self._style).flatten(1)
        if wanted is not None:  # nothing reads the last layer's output at the other tokens
            x, attended = x[wanted], attended[wanted]
        x = torch.add(x, self._out(attended), alpha=self._gain)
        return torch.add(
            x, self._down(do.gate(self._up(do.norm(x, *self._second)))), alpha=self._gain
        )
