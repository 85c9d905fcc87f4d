"""Runs the model forward: over a prefix tree if its architecture allows, else row by row."""

import contextlib
import functools
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import peft
import torch
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from agl_engine_torch import _attention
from agl_engine_torch._attention import Remember, Tree, UnsupportedError, lay_out
from agl_engine_torch._linear import Switch, streamline
from agl_engine_torch._packing import Pack, pack

logger = logging.getLogger("agl")

_MIN_BLOCK = 128


class Network:
    def __init__(
        self, model: Any, device: torch.device, dtype: torch.dtype, adapters: dict[str, str]
    ) -> None:
        """`adapters` names each policy's."""
        # Always in eval mode: dropout would part the trainer's probabilities from the sampler's.
        self.model = model.to(device).eval()
        self.adapters = adapters
        self._switch = Switch()
        streamline(self.model, self._switch)
        self.use(next(iter(adapters)))
        self.plain: Any = model.get_base_model() if isinstance(model, peft.PeftModel) else model
        self.config = self.plain.config.get_text_config()
        self.device = device
        self._dtype = dtype
        self.takes_trees = self._adopt_tree_attention()

    def __call__(self, tokens: Sequence[int], **inputs: Any) -> Any:
        with torch.autocast(self.device.type, self._dtype, enabled=self._dtype != torch.float32):
            return self.plain(input_ids=self.tensor(tokens)[None], **inputs)

    def use(self, policy: str | None) -> None:
        self._switch.use(None if policy is None else self.adapters[policy])

    def tensor(self, numbers: Sequence[int]) -> torch.Tensor:
        return torch.tensor(numbers, dtype=torch.long, device=self.device)

    def tree_logits(
        self, tokens: Sequence[int], positions: Sequence[int], tree: Tree, wanted: Sequence[int]
    ) -> torch.Tensor:
        output = self(
            tokens,
            position_ids=self.tensor(positions)[None],
            logits_to_keep=self.tensor(wanted),
            use_cache=False,
            agl_tree=tree,
        )
        return output.logits[0].float()

    def packs(self, sequences: Mapping[int, list[int]], budget: int) -> Iterator[Pack]:
        if self.takes_trees:
            yield from pack(sequences, budget)
            return
        for index, sequence in sequences.items():
            row = Pack()
            row.add(index, sequence, [])
            yield row

    def pack_logits(
        self, packed: Pack, wanted: Sequence[int], offset: int, remember: Remember
    ) -> torch.Tensor:
        """The pack continues `offset` tokens, whose keys and values `remember` puts first."""
        if not self.takes_trees:
            return self(packed.tokens, use_cache=False).logits[0, self.tensor(wanted)].float()
        runs = [([*range(offset), *(p + offset for p in path)], new) for path, new in packed.runs]
        positions = [position + offset for position in packed.positions]
        # Gathered keys are kept for the backward pass; long blocks bound how many there are.
        blocks = max(1, len(positions) // max(_MIN_BLOCK, max(positions) // 2))
        tree = lay_out(runs, -(-len(positions) // blocks), self.device, remember)
        return self.tree_logits(packed.tokens, positions, tree, wanted)

    def pack_states(self, packed: Pack, offset: int, remember: Remember) -> torch.Tensor:
        """What the output layer would read at each of the pack's tokens."""
        seen: list[torch.Tensor] = []

        def take(_: Any, inputs: tuple[torch.Tensor]) -> torch.Tensor:
            seen.append(inputs[0][0])
            return inputs[0][:, :1] if self.takes_trees else inputs[0]

        with self.plain.get_output_embeddings().register_forward_pre_hook(take):
            self.pack_logits(packed, range(len(packed.tokens)), offset, remember)
        return seen[0]

    @contextlib.contextmanager
    def recomputing(self, share: float) -> Iterator[None]:
        """Gradient checkpointing, of a share of the layers. Transformers' would turn dropout on."""
        layers = [m for m in self.plain.modules() if isinstance(m, GradientCheckpointingLayer)]
        layers = layers[: math.ceil(share * len(layers))]
        for layer in layers:
            layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
        try:
            yield
        finally:
            for layer in layers:
                del layer.forward

    @torch.no_grad()
    def _adopt_tree_attention(self) -> bool:
        original = self.config._attn_implementation
        rows = [[5, 6, 7, 8, 9], [5, 6, 10, 11]]
        try:
            self._check_config()
            expected = self(rows[0], use_cache=False).logits[0, -1].float().softmax(-1)
            self.plain.set_attn_implementation(_attention.NAME)
            # The row that we compare comes last, so that any leak between branches reaches it.
            packed = Pack()
            packed.add(1, rows[1], [])
            packed.add(0, rows[0], packed.paths[1][:2])
            tree = lay_out(packed.runs, 4, self.device)
            logits = self.tree_logits(packed.tokens, packed.positions, tree, packed.paths[0][-1:])
            if self._has_window() and not any(tree.windows):
                raise UnsupportedError("its sliding window is in its mask")
            tolerance = 1e-3 if self._dtype == torch.float32 else 0.2
            if not (logits[0].softmax(-1) - expected).abs().sum() < tolerance:
                raise UnsupportedError("a tree changes its output")
        except Exception as reason:
            self.plain.set_attn_implementation(original)
            logger.warning(
                "%s cannot take a tree mask (%s): using plain rows, which is slower.",
                type(self.plain).__name__,
                reason,
            )
            return False
        return True

    def _check_config(self) -> None:
        """What a probe of a few tokens would not show."""
        if not self.plain.is_backend_compatible():
            raise UnsupportedError("its attention cannot be replaced")
        kinds = set(getattr(self.config, "layer_types", None) or ())
        if others := kinds - {"full_attention", "sliding_attention"}:
            raise UnsupportedError(f"it has {others.pop()} layers")
        rope = str(getattr(self.config, "rope_parameters", ""))
        if "dynamic" in rope or "longrope" in rope:
            raise UnsupportedError("its position encoding depends on the batch's length")

    def _has_window(self) -> bool:
        if kinds := getattr(self.config, "layer_types", None):
            return "sliding_attention" in kinds
        return bool(getattr(self.config, "sliding_window", None))
