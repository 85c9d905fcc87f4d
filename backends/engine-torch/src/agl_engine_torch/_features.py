"""Images' features, and how they enter the language model in place of its own embeddings."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from agl_engine_torch._image_tokens import id_of, image_of, lag_of


@dataclass(eq=False)
class Features:
    """What a model hands its language model for one image. Each tensor has a row for each token."""

    serial: int
    slots: list[int]
    """The places of those tokens that stand for the image, among the markers around them."""
    embeddings: Tensor
    deeper: list[Tensor]
    """Qwen3-VL adds these after its first layers."""
    offsets: Tensor | None
    """[token, axis]: its rotary position less its index, if positions have several axes."""
    lag: int
    """How much less than its length it advances the position."""
    bidirectional: bool
    """Whether its tokens see those after them too, as in Gemma 3."""

    @property
    def size(self) -> int:
        return self.embeddings.nbytes * (1 + len(self.deeper))


class Shown:
    """The features that some call or cache still holds, by serial."""

    def __init__(self) -> None:
        self.features: WeakValueDictionary[int, Features] = WeakValueDictionary()
        self.axes = 0
        self.bidirectional = 0
        """The most tokens of an image that see one another, and so must be read in one pass."""
        self.any = False

    def add(self, features: Features) -> None:
        self.features[features.serial] = features
        self.axes = 0 if features.offsets is None else features.offsets.shape[1]
        if features.bidirectional:
            self.bidirectional = max(self.bidirectional, len(features.embeddings))
        self.any = True


class Substitution:
    """For one pass over these numbers, which are [row, token]."""

    def __init__(self, shown: Shown, tokens: Tensor, positions: Tensor) -> None:
        self._in_image = image_of(tokens) > 0
        self.ids = id_of(tokens).masked_fill(self._in_image, 0)
        pictured = tokens[self._in_image]
        serials, counts = image_of(pictured).unique_consecutive(return_counts=True)
        self._parts = [
            (shown.features[serial], places)
            for serial, places in zip(
                serials.tolist(), id_of(pictured).cpu().split(counts.tolist()), strict=False
            )
        ]
        self._positions = None
        if shown.axes:
            self._positions = (positions - lag_of(tokens))[..., None].repeat(1, 1, shown.axes)
            if self._parts:
                self._positions[self._in_image] += self._rows(lambda each: each.offsets)

    def embedded(self, embeddings: Tensor) -> Tensor:
        if not self._parts:
            return embeddings
        rows = self._rows(lambda each: each.embeddings).to(embeddings.dtype)
        return embeddings.masked_scatter(self._in_image.view(*embeddings.shape[:-1], 1), rows)

    @contextlib.contextmanager
    def entering(self, decoder: Any) -> Iterator[None]:
        def enter(_: Any, args: Any, given: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            if (own := given.get("inputs_embeds")) is None:
                own = decoder.get_input_embeddings()(self.ids)
            given = given | {"input_ids": None, "inputs_embeds": self.embedded(own)}
            if self._positions is not None:
                given["position_ids"] = self._positions.permute(2, 0, 1)
            if self._parts and (depth := len(self._parts[0][0].deeper)):
                given["visual_pos_masks"] = self._in_image
                given["deepstack_visual_embeds"] = [
                    self._rows(lambda each, layer=layer: each.deeper[layer])
                    for layer in range(depth)
                ]
            return args, given

        with decoder.register_forward_pre_hook(enter, with_kwargs=True):
            yield

    def _rows(self, of: Any) -> Tensor:
        rows = [of(features)[places] for features, places in self._parts]
        return torch.cat(rows).to(self.ids.device)
