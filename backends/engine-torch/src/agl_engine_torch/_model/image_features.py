"""Encoded images, and how they replace the embeddings of their placeholder tokens."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from agl_engine_torch._model.image_tokens import id_of, image_of, lag_of


@dataclass(eq=False)
class ImageFeatures:
    """The vision encoder's output for one image. Each tensor has a row for each token."""

    serial: int
    slots: list[int]
    """Which of those tokens are placeholders. The rest are text, such as markers between tiles."""
    embeddings: Tensor
    deepstack: list[Tensor]
    """Qwen3-VL adds these after its first layers."""
    offsets: Tensor | None
    """[token, axis]: its rotary position minus its index, if positions have several axes."""
    lag: int
    """Its number of tokens, minus how far it advances the rotary position."""
    bidirectional: bool
    """Whether its tokens see those after them too, as in Gemma 3."""

    @property
    def size(self) -> int:
        return self.embeddings.nbytes * (1 + len(self.deepstack))


class ImageRegistry:
    """The features that some call or cache still holds, by serial."""

    def __init__(self) -> None:
        self.features: WeakValueDictionary[int, ImageFeatures] = WeakValueDictionary()
        self.axes = 0
        self.longest_bidirectional = 0
        """The most tokens of one image that all see each other, and so need a single pass."""
        self._is_used = False

    def add(self, features: ImageFeatures) -> None:
        self.features[features.serial] = features
        self.axes = 0 if features.offsets is None else features.offsets.shape[1]
        if features.bidirectional:
            self.longest_bidirectional = max(self.longest_bidirectional, len(features.embeddings))
        self._is_used = True

    def embed(self, layer: Callable[[Tensor], Tensor], tokens: Tensor, positions: Tensor) -> Tensor:
        """The embeddings of one row of extended ids, with the images' features in place."""
        if not self._is_used:
            return layer(tokens)
        inputs = _ImageInputs(self, tokens[None], positions[None])
        return inputs.embedded(layer(inputs.ids[0]))

    @contextlib.contextmanager
    def inserted(self, decoder: Any, tokens: Tensor, positions: Tensor) -> Iterator[Tensor]:
        """Yields plain ids for the model. Meanwhile its `decoder` gets the images' features."""
        if not self._is_used:
            yield tokens
            return
        inputs = _ImageInputs(self, tokens, positions)
        with inputs.hooked(decoder):
            yield inputs.ids


class _ImageInputs:
    """The image features and positions for one pass over extended ids, given as [row, token]."""

    def __init__(self, registry: ImageRegistry, tokens: Tensor, positions: Tensor) -> None:
        self._in_image = image_of(tokens) > 0
        self.ids = id_of(tokens).masked_fill(self._in_image, 0)
        inside = tokens[self._in_image]
        serials, counts = image_of(inside).unique_consecutive(return_counts=True)
        pairs = zip(serials.tolist(), id_of(inside).cpu().split(counts.tolist()), strict=False)
        self._parts = [(registry.features[serial], places) for serial, places in pairs]
        self._positions = None
        if registry.axes:
            self._positions = (positions - lag_of(tokens))[..., None].repeat(1, 1, registry.axes)
            if self._parts:
                self._positions[self._in_image] += self._rows(lambda each: each.offsets)

    def embedded(self, embeddings: Tensor) -> Tensor:
        if not self._parts:
            return embeddings
        rows = self._rows(lambda each: each.embeddings).to(embeddings.dtype)
        return embeddings.masked_scatter(self._in_image.view(*embeddings.shape[:-1], 1), rows)

    @contextlib.contextmanager
    def hooked(self, decoder: Any) -> Iterator[None]:
        def enter(_: Any, args: Any, given: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            if (own := given.get("inputs_embeds")) is None:
                own = decoder.get_input_embeddings()(self.ids)
            given = given | {"input_ids": None, "inputs_embeds": self.embedded(own)}
            if self._positions is not None:
                given["position_ids"] = self._positions.permute(2, 0, 1)
            if self._parts and (depth := len(self._parts[0][0].deepstack)):
                given["visual_pos_masks"] = self._in_image
                layers = [self._rows(lambda each, n=n: each.deepstack[n]) for n in range(depth)]
                given["deepstack_visual_embeds"] = layers
            return args, given

        with decoder.register_forward_pre_hook(enter, with_kwargs=True):
            yield

    def _rows(self, of: Any) -> Tensor:
        rows = [of(features)[places] for features, places in self._parts]
        return torch.cat(rows).to(self.ids.device)
