"""Runs the model forward: over a prefix tree if its architecture allows, else row by row."""

import contextlib
import functools
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import peft
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from agl.plugin import EngineError
from agl_engine_torch import _attention
from agl_engine_torch._attention import Attend, Remember, UnsupportedError, over_tree
from agl_engine_torch._features import Shown, Substitution
from agl_engine_torch._fused import Fused
from agl_engine_torch._head import Head
from agl_engine_torch._image_tokens import image_runs
from agl_engine_torch._kernels import Style
from agl_engine_torch._layout import Layout
from agl_engine_torch._linear import Projection, Switch, streamline
from agl_engine_torch._native import kernels
from agl_engine_torch._native.build import BuildError, library
from agl_engine_torch._packing import Pack, pack
from agl_engine_torch._products import CAN_PACK

logger = logging.getLogger("agl")

_PROBE = [5, 6, 7, 8, 9]


class Network:
    """A faster path is taken only once it has given the model's own output on a few tokens."""

    def __init__(
        self,
        model: Any,
        device: torch.device,
        dtype: torch.dtype,
        adapters: dict[str, str],
    ) -> None:
        """`adapters` names each policy's."""
        # Always in eval mode: dropout would part the trainer's probabilities from the sampler's.
        self.model = model.to(device).eval()
        self.plain: Any = model.get_base_model() if isinstance(model, peft.PeftModel) else model
        self.config = self.plain.config.get_text_config()
        self.adapters, self.device, self.dtype = adapters, device, dtype
        self.fused: Fused | None = None
        self.native = False
        """Whether the compiled CPU kernels are in use."""
        self.passes = 0
        """Forward, so far."""
        self.shown = Shown()
        self._again = 0
        self._switch = Switch()
        self._projections = streamline(self.model, self._switch)
        self.use(next(iter(adapters)))
        if getattr(self.config, "attn_logit_softcapping", None):
            self.plain.set_attn_implementation("eager")  # the others leave the cap out
        self._own_attention = self.config._attn_implementation
        with torch.no_grad():
            with self._head_inputs(slice(None)) as seen:
                expected = self([_PROBE], use_cache=False).logits[0, -1].float()
            with self.autocast():
                self.head = Head(self.plain, seen[0][-1:], expected)
            styles = self._adopt_tree_attention(expected)
            self.takes_trees = bool(styles)
            if styles:
                self._fuse(styles, expected)
        self._expected = expected

    def __call__(self, rows: Sequence[Sequence[int]], start: int = 0, **inputs: Any) -> Any:
        """`start` tokens come before each row, unless `position_ids` say otherwise."""
        self.passes += 1
        tokens = self.tensor(rows)
        positions = inputs.get("position_ids", self.tensor([range(start, start + len(rows[0]))]))
        with self.autocast(), self._with_images(tokens, positions) as ids:
            return self.plain(input_ids=ids, **inputs)

    def as_published(self, whole: Any, ids: list[int], **inputs: Any) -> Any:
        """The model's own pass. `whole` is the model with its vision encoder."""
        self.plain.set_attn_implementation(self._own_attention)
        try:
            with self.autocast(), self._head_inputs(slice(-1, None)):
                return whole(input_ids=self.tensor([ids]), **inputs)
        finally:
            if self.takes_trees:
                self.plain.set_attn_implementation(_attention.NAME)
            if hasattr(self.plain.base_model, "rope_deltas"):  # it would shift the next row
                self.plain.base_model.rope_deltas = None

    def attention(self, layout: Layout, tokens: list[int], remember: Remember | None) -> Attend:
        together = image_runs(tokens) if self.shown.bidirectional else ()
        return over_tree(layout, remember, native=self.native, together=together)

    @contextlib.contextmanager
    def _with_images(self, tokens: Tensor, positions: Tensor) -> Iterator[Tensor]:
        """Yields the ids to give the model."""
        if not self.shown.any:
            yield tokens
            return
        substitution = Substitution(self.shown, tokens, positions)
        with substitution.entering(self._decoder):
            yield substitution.ids

    @functools.cached_property
    def _decoder(self) -> Any:
        return self.plain.get_decoder()

    def autocast(self) -> torch.autocast:
        mixed = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype, enabled=mixed, cache_enabled=False)

    def use(self, policy: str | None) -> None:
        self._switch.use(None if policy is None else self.adapters[policy])

    def forget_weights(self) -> None:
        self._switch.joined.clear()

    def speed_up(self, room: int, *, compiled: bool | None) -> None:
        """With `compiled` left open, a missing compiler is no cause for a warning."""
        if self.device.type != "cpu":
            if self.fused and (self.device.type == "cuda" if compiled is None else compiled):
                self.fused.elementwise.compile(self.device, self.dtype)
            return
        try:
            self.native = compiled is not False and bool(library())
        except BuildError as reason:
            level = logging.WARNING if compiled else logging.INFO
            logger.log(level, "Going on without the compiled CPU kernels: %s.", reason)
        if self.native and self.fused and self.dtype == torch.float32:
            do = self.fused.elementwise
            do.norm, do.rotate, do.gate = kernels.norm, kernels.rotate, kernels.gate
        self._pack_weights(room)
        if self.native and self.takes_trees:
            try:
                with torch.no_grad():
                    self._probe(self._expected)
            except UnsupportedError:
                message = "the compiled kernels change the model's output: set compile=false"
                raise EngineError(message) from None

    def _pack_weights(self, room: int) -> None:
        """Speeds up the few rows of a decoding step on a CPU, if a second copy fits in `room`."""
        projections = self._projections
        if self.fused:
            head = self.plain.get_output_embeddings().forward
            projections = self.fused.projections + [head] * isinstance(head, Projection)
        if CAN_PACK and sum(each.weight.nbytes for each in projections) <= room:
            sizes = [each.weight.numel() for each in projections]
            places = (
                kernels.huge_pages(sizes, torch.bfloat16) if self.native else [None] * len(sizes)
            )
            for each, memory in zip(projections, places, strict=True):
                each.pack(memory)

    def tensor(self, numbers: Any) -> Tensor:
        return torch.from_numpy(np.array(numbers, np.int64)).to(self.device)

    def logits(self, states: Tensor) -> Tensor:
        with self.autocast():
            return self.head(states)

    def states(
        self, tokens: Tensor, positions: Tensor, attend: Attend, wanted: Tensor | None = None
    ) -> Tensor:
        """What the output layer would read, at the wanted tokens of a tree."""
        self.passes += 1
        with self.autocast():
            if self.fused:
                # A decoding step, which wants every token, reads no image and must not wait.
                if self.shown.any and wanted is not None:
                    images = Substitution(self.shown, tokens[None], positions[None])
                    x = images.embedded(self._decoder.embed_tokens(images.ids[0]))
                else:
                    x = self._decoder.embed_tokens(tokens)
                return self.fused(x, positions, attend, wanted, self._again)
            with (
                self._head_inputs(slice(0)) as seen,
                self._with_images(tokens[None], positions[None]) as ids,
            ):
                inputs = {"input_ids": ids, "position_ids": positions[None]}
                self.plain(**inputs, use_cache=False, agl_attend=attend)
        return seen[0] if wanted is None else seen[0][wanted]

    def packs(self, sequences: Mapping[int, list[int]], budget: int) -> Iterator[Pack]:
        if self.takes_trees:
            yield from pack(sequences, budget)
            return
        for index, sequence in sequences.items():
            row = Pack()
            row.add(index, sequence, [])
            yield row

    def pack_states(
        self, packed: Pack, wanted: Sequence[int], offset: int = 0, remember: Remember | None = None
    ) -> Tensor:
        """The pack continues `offset` tokens, whose keys and values `remember` puts first."""
        if not self.takes_trees:
            with self._head_inputs(slice(1)) as seen:
                self([packed.tokens], use_cache=False)
            return seen[0][self.tensor(wanted)]
        stem = np.arange(offset)
        runs = [(np.append(stem, np.add(path, offset)), new) for path, new in packed.runs if new]
        attend = self.attention(Layout(runs, offset, self.device), packed.tokens, remember)
        tokens, positions = self.tensor([packed.tokens, packed.positions])
        return self.states(tokens, positions + offset, attend, self.tensor(wanted))

    @contextlib.contextmanager
    def recomputing(self, share: float) -> Iterator[None]:
        """Gradient checkpointing, of a share of the layers. Transformers' would turn dropout on."""
        self._again, layers = math.ceil(share * self.config.num_hidden_layers), []
        if self._again and not self.fused:
            modules = self.plain.get_decoder().modules()
            layers = [m for m in modules if isinstance(m, GradientCheckpointingLayer)][
                : self._again
            ]
        for layer in layers:
            layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
        try:
            yield
        finally:
            self._again = 0
            for layer in layers:
                del layer.forward

    def agrees(self, logits: Tensor, expected: Tensor) -> bool:
        distance = (logits.float().softmax(-1) - expected.float().softmax(-1)).abs().sum(-1)
        return bool(distance.max() < (1e-3 if self.dtype == torch.float32 else 0.2))

    def check_positions(self) -> None:
        """What a probe of a few tokens would not show of rows that share a pass."""
        rope = str(getattr(self.config, "rope_parameters", ""))
        if "dynamic" in rope or "longrope" in rope:
            raise UnsupportedError("its position encoding depends on the batch's length")
        if "chunked_attention" in (getattr(self.config, "layer_types", None) or ()):
            raise UnsupportedError("it has chunked_attention layers")

    @contextlib.contextmanager
    def _head_inputs(self, passed: slice) -> Iterator[list[Tensor]]:
        """Collects them, and lets only a few through to become logits."""
        seen: list[Tensor] = []

        def take(_: Any, inputs: tuple[Tensor]) -> Tensor:
            seen.append(inputs[0][0])
            return inputs[0][:, passed]

        with self.plain.get_output_embeddings().register_forward_pre_hook(take):
            yield seen

    def _probe(self, expected: Tensor) -> dict[int, Style]:
        # The row that we compare comes last, so that any leak between branches reaches it.
        packed, styles = Pack(), {}
        packed.add(1, [*_PROBE[:2], 10, 11], [])
        packed.add(0, _PROBE, packed.paths[1][:2])
        tree = over_tree(Layout(packed.runs, 0, self.device), native=self.native)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, style: Style) -> Tensor:
            if layer in styles:
                raise UnsupportedError("a layer attends more than once")
            styles[layer] = style
            return tree(layer, query, key, value, style)

        tokens, positions = self.tensor([packed.tokens, packed.positions])
        states = self.states(tokens, positions, attend, self.tensor(packed.paths[0][-1:]))
        if not self.agrees(self.logits(states)[0], expected):
            raise UnsupportedError("a tree changes its output")
        return styles

    def _adopt_tree_attention(self, expected: Tensor) -> dict[int, Style]:
        kinds = set(getattr(self.config, "layer_types", None) or ())
        has_window = (
            "sliding_attention" in kinds if kinds else getattr(self.config, "sliding_window", 0)
        )
        try:
            if not self.plain.is_backend_compatible():
                raise UnsupportedError("its attention cannot be replaced")
            if others := kinds - {"full_attention", "sliding_attention"}:
                raise UnsupportedError(f"it has {others.pop()} layers")
            self.check_positions()
            self.plain.set_attn_implementation(_attention.NAME)
            styles = self._probe(expected)
            if has_window and not any(style.window for style in styles.values()):
                raise UnsupportedError("its sliding window is in its mask")
        except Exception as reason:
            self.plain.set_attn_implementation(self._own_attention)
            logger.warning(
                "%s cannot take a tree mask (%s): using plain rows, which is slower.",
                type(self.plain).__name__,
                reason,
            )
            return {}
        return styles

    def _fuse(self, styles: dict[int, Style], expected: Tensor) -> None:
        try:
            self.fused = Fused(self.plain.get_decoder(), styles, self._switch)
            self._probe(expected)
        except (UnsupportedError, AttributeError) as reason:
            self.fused = None
            logger.debug("Using transformers' own layers: %s", reason)
