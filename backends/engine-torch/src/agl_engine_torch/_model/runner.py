"""The forward pass: over a prefix tree if the architecture allows, else one row at a time."""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import peft
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from agl_engine_torch._layers.attention import Attend, JoinKV, tree_attention
from agl_engine_torch._layers.linear import AdapterSwitch, cast_once, patch_linears
from agl_engine_torch._layers.llama import FusedLlama
from agl_engine_torch._layers.lm_head import LMHead
from agl_engine_torch._layers.tree_layout import TreeLayout
from agl_engine_torch._model.image_features import ImageRegistry
from agl_engine_torch._model.image_tokens import image_runs
from agl_engine_torch._model.packing import Pack

PROBE = [5, 6, 7, 8, 9]


class ModelRunner:
    """It starts on transformers' own layers. `fast_paths.py` turns the faster ones on."""

    def __init__(
        self, model: Any, device: torch.device, dtype: torch.dtype, adapters: Mapping[str, str]
    ) -> None:
        """`adapters` has the name of each policy's LoRA adapter."""
        # Always in eval mode: with dropout, the learner and the sampler would disagree.
        self.model = model.to(device).eval()
        self.hf_model: Any = model.get_base_model() if isinstance(model, peft.PeftModel) else model
        """Without PEFT's wrapper. Its layers still hold their adapters."""
        self.config = self.hf_model.config.get_text_config()
        self.adapters, self.device, self.dtype = adapters, device, dtype
        self.supports_trees = self.uses_cpu_kernels = False
        self.fused: FusedLlama | None = None
        self.forward_passes = 0
        self.images = ImageRegistry()
        self.switch = AdapterSwitch()
        self.linears = patch_linears(self.model, self.switch)
        if dtype != torch.float32 and model is self.hf_model:
            cast_once(model, self.switch, dtype)
        self._recomputed_layers = 0
        self.use_policy(next(iter(adapters)))
        if getattr(self.config, "attn_logit_softcapping", None):
            self.hf_model.set_attn_implementation("eager")  # the others leave the cap out
        self.hf_attention: str = self.config._attn_implementation
        with torch.no_grad():
            with self.capturing_hidden_states(slice(None)) as captured:
                self.probe_logits = self([PROBE], use_cache=False).logits[0, -1].float()
                """What transformers gives after PROBE. A faster path must give the same."""
            with self.autocast():
                self.lm_head = LMHead(self.hf_model, captured[0][-1:], self.probe_logits)

    def __call__(self, rows: Sequence[Sequence[int]], start: int = 0, **inputs: Any) -> Any:
        """Transformers' own pass. Positions begin at `start`, unless `position_ids` are given."""
        self.forward_passes += 1
        tokens = self.tensor(rows)
        positions = inputs.get("position_ids", self.tensor([range(start, start + len(rows[0]))]))
        with self.autocast(), self.images.inserted(self.decoder, tokens, positions) as ids:
            return self.hf_model(input_ids=ids, **inputs)

    def hidden_states(
        self, tokens: Tensor, positions: Tensor, attend: Attend, wanted: Tensor | None = None
    ) -> Tensor:
        """The output layer's inputs at the `wanted` tokens of a tree, or at all of them."""
        self.forward_passes += 1
        with self.autocast():
            if self.fused:
                # A decoding step holds no image, and looking for one would wait for the GPU.
                if wanted is None:
                    x = self.decoder.embed_tokens(tokens)
                else:
                    x = self.images.embed(self.decoder.embed_tokens, tokens, positions)
                return self.fused(x, positions, attend, wanted, self._recomputed_layers)
            images = self.images.inserted(self.decoder, tokens[None], positions[None])
            with self.capturing_hidden_states(slice(0)) as captured, images as ids:
                inputs = {"input_ids": ids, "position_ids": positions[None]}
                self.hf_model(**inputs, use_cache=False, agl_attend=attend)
        return captured[0] if wanted is None else captured[0][wanted]

    def packed_hidden_states(
        self, packed: Pack, wanted: Sequence[int], offset: int = 0, join_kv: JoinKV | None = None
    ) -> Tensor:
        """The pack follows a prefix of `offset` tokens, whose keys and values `join_kv` adds."""
        if not self.supports_trees:
            with self.capturing_hidden_states(slice(1)) as captured:
                self([packed.tokens], use_cache=False)
            return captured[0][self.tensor(wanted)]
        prefix = np.arange(offset)
        runs = [(np.append(prefix, np.add(path, offset)), new) for path, new in packed.runs if new]
        attend = self.attention(TreeLayout(runs, offset, self.device), packed.tokens, join_kv)
        tokens, positions = self.tensor([packed.tokens, packed.positions])
        return self.hidden_states(tokens, positions + offset, attend, self.tensor(wanted))

    def logits(self, hidden_states: Tensor) -> Tensor:
        with self.autocast():
            return self.lm_head(hidden_states)

    def attention(self, layout: TreeLayout, tokens: list[int], join_kv: JoinKV | None) -> Attend:
        spans = image_runs(tokens) if self.images.longest_bidirectional else ()
        return tree_attention(layout, join_kv, use_cpu=self.uses_cpu_kernels, bidirectional=spans)

    def use_policy(self, policy: str | None) -> None:
        self.switch.use(None if policy is None else self.adapters[policy])

    @contextlib.contextmanager
    def gradient_checkpointing(self, share: float) -> Iterator[None]:
        """Recomputes this share of the layers. Transformers' own setting would turn dropout on."""
        count, layers = math.ceil(share * self.config.num_hidden_layers), []
        if count and not self.fused:
            modules = self.decoder.modules()
            layers = [m for m in modules if isinstance(m, GradientCheckpointingLayer)][:count]
        for layer in layers:
            layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
        self._recomputed_layers = count
        try:
            yield
        finally:
            self._recomputed_layers = 0
            for layer in layers:
                del layer.forward

    @contextlib.contextmanager
    def capturing_hidden_states(self, kept: slice) -> Iterator[list[Tensor]]:
        """Collects the output layer's inputs. To save memory, only `kept` tokens get logits."""
        captured: list[Tensor] = []

        def capture(_: Any, inputs: tuple[Tensor]) -> Tensor:
            captured.append(inputs[0][0])
            return inputs[0][:, kept]

        with self.hf_model.get_output_embeddings().register_forward_pre_hook(capture):
            yield captured

    def logits_agree(self, logits: Tensor, expected: Tensor) -> bool:
        distance = (logits.float().softmax(-1) - expected.float().softmax(-1)).abs().sum(-1)
        return bool(distance.max() < (1e-3 if self.dtype == torch.float32 else 0.2))

    @functools.cached_property
    def decoder(self) -> Any:
        return self.hf_model.get_decoder()

    def autocast(self) -> torch.autocast:
        mixed = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype, enabled=mixed, cache_enabled=False)

    def tensor(self, numbers: Any) -> Tensor:
        return torch.from_numpy(np.array(numbers, np.int64)).to(self.device)
