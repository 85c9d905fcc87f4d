"""Llama-style decoder layers with merged QKV and gate/up projections, on the loaded weights."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from agl_engine_torch._layers import cpu
from agl_engine_torch._layers.attention import Attend, UnsupportedError
from agl_engine_torch._layers.attention_backends import AttentionParams
from agl_engine_torch._layers.elementwise import ElementwiseOps
from agl_engine_torch._layers.linear import AdapterSwitch, LoRALinear, is_supported_linear

_FAMILY = {"llama", "mistral", "qwen2", "qwen3", "granite", "granitemoehybrid"}


class FusedLlama:
    """Residuals and norms stay in float32, which keeps a bfloat16 sampler and learner closer."""

    def __init__(
        self, decoder: Any, params: dict[int, AttentionParams], switch: AdapterSwitch
    ) -> None:
        config = decoder.config
        if config.model_type not in _FAMILY or config.hidden_act != "silu":
            raise UnsupportedError(f"{config.model_type} has layers of another shape")
        if getattr(config, "num_local_experts", 0) or decoder.rotary_emb is None:
            raise UnsupportedError("it has experts, or no rotary positions")
        if any(isinstance(m, BaseTunerLayer) and "norm" in n for n, m in decoder.named_modules()):
            raise UnsupportedError("its norms have adapters")
        self.linears: list[LoRALinear] = []
        self.ops = ElementwiseOps()
        self._decoder, self._switch = decoder, switch
        self._layers = [
            _DecoderLayer(layer, index, params[index], self._merged, self.ops)
            for index, layer in enumerate(decoder.layers)
        ]

    def __call__(
        self, x: Any, positions: Tensor, attend: Attend, wanted: Tensor | None, recompute: int
    ) -> Tensor:
        """`x` are embeddings. The first `recompute` layers run again in the backward pass."""
        x, rope = self._inputs(x, positions)
        for index, layer in enumerate(self._layers):
            inputs = x, rope, attend, wanted if layer is self._layers[-1] else None
            is_recomputed = index < recompute
            x = checkpoint(layer, *inputs, use_reentrant=False) if is_recomputed else layer(*inputs)
        return self._final_norm(x)

    def decode_on_cpu(
        self, tokens: Tensor, positions: Tensor, step: cpu.Step, caches: Iterable[Tensor]
    ) -> Tensor | None:
        """A decoding step in one compiled call, or None if the kernels cannot take every layer."""
        if not (packed := self._switch.cache(self, self._pack)):
            return None
        x, rope = self._inputs(self._decoder.embed_tokens(tokens), positions)
        return self._final_norm(packed(x, rope, step, caches))

    def _pack(self) -> cpu.PackedDecoder | None:
        layers = [packed for layer in self._layers if (packed := layer.packed())]
        return cpu.PackedDecoder(layers) if len(layers) == len(self._layers) else None

    def _inputs(self, x: Tensor, positions: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        x = x.float() * getattr(self._decoder, "embedding_multiplier", 1)
        cos, sin = (each[0, :, None] for each in self._decoder.rotary_emb(x, positions[None]))
        first, second = sin.chunk(2, -1)
        return x, (cos, torch.cat([-first, second], -1))

    def _final_norm(self, x: Tensor) -> Tensor:
        return self.ops.rms_norm(x, self._decoder.norm.weight, self._decoder.norm.variance_epsilon)

    def _merged(self, layers: Sequence[Any]) -> Callable[[Tensor], Tensor]:
        if all(map(is_supported_linear, layers)):
            self.linears.append(LoRALinear(layers, self._switch))
            return self.linears[-1]
        return layers[0] if len(layers) == 1 else lambda x: torch.cat([f(x) for f in layers], -1)


class _DecoderLayer:
    def __init__(
        self, layer: Any, index: int, params: AttentionParams, merged: Any, ops: ElementwiseOps
    ) -> None:
        attention = layer.self_attn
        self._index, self._params, self._ops = index, params, ops
        self._qkv = merged([attention.q_proj, attention.k_proj, attention.v_proj])
        self._out = merged([attention.o_proj])
        if hasattr(layer, "shared_mlp"):
            mlp = layer.shared_mlp
            self._up, self._down = merged([mlp.input_linear]), merged([mlp.output_linear])
        else:
            mlp = layer.mlp
            self._up, self._down = merged([mlp.gate_proj, mlp.up_proj]), merged([mlp.down_proj])
        config, self._head_dim = attention.config, attention.head_dim
        self._heads = [config.num_attention_heads, *[config.num_key_value_heads] * 2]
        self._residual_scale = getattr(layer, "residual_multiplier", 1)
        norms = [layer.input_layernorm, layer.post_attention_layernorm]
        norms += [getattr(attention, n) for n in ("q_norm", "k_norm") if hasattr(attention, n)]
        pairs = ((norm.weight, norm.variance_epsilon) for norm in norms)
        self._input_norm, self._mlp_norm, *self._qk_norms = pairs

    def packed(self) -> cpu.PackedLayer | None:
        own, params = (self._qkv, self._out, self._up, self._down), self._params
        linears = [p for each in own if isinstance(each, LoRALinear) and (p := each.packed())]
        if len(linears) < len(own) or not params.is_standard:
            return None
        norms = [self._input_norm, self._mlp_norm, *self._qk_norms]
        attention = self._heads[0], self._heads[1], self._head_dim, params.window or 0, params.scale
        layer = cpu.PackedLayer(linears, norms, *attention, self._residual_scale)
        return layer if layer.is_supported() else None

    def __call__(
        self, x: Tensor, rope: tuple[Tensor, Tensor], attend: Attend, wanted: Tensor | None
    ) -> Tensor:
        ops, (queries, keys, _) = self._ops, self._heads
        heads = self._qkv(ops.rms_norm(x, *self._input_norm)).view(x.shape[0], -1, self._head_dim)
        qk, value = heads.split_with_sizes([queries + keys, keys], 1)
        if self._qk_norms:
            pairs = zip(qk.split_with_sizes([queries, keys], 1), self._qk_norms, strict=True)
            qk = torch.cat([ops.rms_norm(part, *norm).to(value.dtype) for part, norm in pairs], 1)
        query, key = ops.apply_rope(qk, *rope).split_with_sizes([queries, keys], 1)
        attended = attend(self._index, query, key, value, self._params).flatten(1)
        if wanted is not None:  # nothing reads the last layer's output at the other tokens
            x, attended = x[wanted], attended[wanted]
        x = torch.add(x, self._out(attended), alpha=self._residual_scale)
        mlp = self._down(ops.silu_and_mul(self._up(ops.rms_norm(x, *self._mlp_norm))))
        return torch.add(x, mlp, alpha=self._residual_scale)
