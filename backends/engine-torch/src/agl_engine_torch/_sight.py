"""Runs the frozen vision encoder once for each image, and numbers a prompt's tokens by them."""

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from agl.plugin import EngineError, RequestError, Triplet
from agl_engine_torch import _image_tokens
from agl_engine_torch._features import Features
from agl_engine_torch._model import Source
from agl_engine_torch._network import Network
from agl_engine_torch._packing import Pack
from agl_renderer import Vision

_KEPT_BYTES = 2**29
_HANDLED = {"inputs_embeds", "position_ids", "attention_mask"}
_HANDLED |= {"visual_pos_masks", "deepstack_visual_embeds", "cache_position"}


@dataclass(frozen=True)
class Seen:
    tokens: list[int]
    images: list[Features]
    """Hold this for as long as the tokens are in use."""


class _Reached(Exception):
    """The pass has come to the language model."""


class Sight:
    def __init__(self, network: Network, source: Source) -> None:
        self._network, self._source, self._vision = network, source, source.vision
        self.encoded = 0
        """Images that went through the encoder, so far."""
        self._checked = False
        self._held: WeakValueDictionary[str, Features] = WeakValueDictionary()
        self._latest: OrderedDict[str, Features] = OrderedDict()
        self._bytes = 0

    def look(self, ids: list[int], urls: Sequence[str]) -> Seen:
        """Raises RequestError unless the images fill exactly the places that the prompt has."""
        if not self._vision:
            if urls:
                raise RequestError("a prompt holds an image, and this model takes only text")
            return Seen(ids, [])
        images = [self._features(url) for url in urls]
        return Seen(_numbered(ids, images, self._vision.token), images)

    @contextlib.contextmanager
    def showing(self, triplets: Sequence[Triplet]) -> Iterator[list[Triplet]]:
        """The same triplets, with their prompts as `look` numbers them."""
        try:
            seen = [self.look(each.prompt_ids, each.images) for each in triplets]
        except RequestError as error:
            raise EngineError(f"a call cannot be trained on: {error}") from None
        yield [replace(t, prompt_ids=s.tokens) for t, s in zip(triplets, seen, strict=True)]

    @functools.cached_property
    def _whole(self) -> Any:
        return self._source.whole(self._network.plain)

    def _features(self, url: str) -> Features:
        key = Vision.digest_of(url)
        features = self._held[key] = self._held.get(key) or self._encode(url)
        self._bytes += 0 if self._latest.pop(key, None) else features.size
        self._latest[key] = features
        while self._bytes > _KEPT_BYTES:
            self._bytes -= self._latest.popitem(last=False)[1].size
        return features

    @torch.inference_mode()
    def _encode(self, url: str) -> Features:
        """The model's own pass, up to its language model. For the first image it runs on."""
        assert self._vision
        network, given, logits = self._network, {}, None
        inputs = self._vision.inputs(url, "Look:\n", "\nWhat is it?")
        ids = inputs.pop("input_ids")[0].tolist()
        inputs.pop("labels", None)

        def take(_: Any, args: Any, arguments: dict[str, Any]) -> None:
            given.update(arguments)
            if self._checked:
                raise _Reached

        with (
            network.plain.get_decoder().register_forward_pre_hook(take, with_kwargs=True),
            contextlib.suppress(_Reached),
        ):
            tensors = {name: value.to(network.device) for name, value in inputs.items()}
            output = network.as_published(self._whole, ids, use_cache=False, **tensors)
            logits = output.logits[0, -1]
        self.encoded += 1
        features = self._read(given, [n for n, id in enumerate(ids) if id == self._vision.token])
        network.shown.add(features)
        if logits is not None:
            self._check(_numbered(ids, [features], self._vision.token), logits)
        return features

    def _read(self, given: dict[str, Any], places: list[int]) -> Features:
        others = [k for k, v in given.items() if isinstance(v, Tensor) and k not in _HANDLED]
        if others or not places or given.get("inputs_embeds") is None:
            raise self._refusal(f"its language model reads `{others[0] if others else 'text'}`")
        span = slice(places[0], places[-1] + 1)
        slots = [place - span.start for place in places]

        def spread(rows: Tensor) -> Tensor:
            whole = rows.new_zeros(span.stop - span.start, rows.shape[-1], device="cpu")
            return whole.index_put_((torch.tensor(slots),), rows.cpu())

        offsets, lag, positions = None, 0, given.get("position_ids")
        if positions is not None and positions.ndim == 3:
            offsets = positions[-3:, 0].T.cpu() - torch.arange(positions.shape[-1])[:, None]
            offsets, lag = offsets[span], -int(offsets[-1, 0])
        ahead = _sees_ahead(given.get("attention_mask"))
        if ahead - set(places) or (ahead and not self._network.takes_trees):
            raise self._refusal("its tokens attend to later ones in a way that AGL does not know")
        return Features(
            serial=self.encoded % _image_tokens.MOST_IMAGES + 1,
            slots=slots,
            embeddings=spread(given["inputs_embeds"][0, places]),
            deeper=[spread(rows) for rows in given.get("deepstack_visual_embeds") or ()],
            offsets=offsets,
            lag=lag,
            bidirectional=bool(ahead),
        )

    def _check(self, tokens: list[int], expected: Tensor) -> None:
        row = Pack()
        row.add(0, tokens, [])
        states = self._network.pack_states(row, [len(tokens) - 1])
        if not self._network.agrees(self._network.logits(states)[0], expected):
            raise self._refusal("AGL's pass does not give the model's own output")
        self._checked = True

    def _refusal(self, why: str) -> RequestError:
        name = type(self._network.plain).__name__
        problem = f"the torch engine cannot show images to {name}: {why}"
        return RequestError(problem, "unsupported_content")


def _numbered(ids: list[int], images: Sequence[Features], image_token: int) -> list[int]:
    wanted = sum(len(each.slots) for each in images)
    if (found := ids.count(image_token)) != wanted:
        raise RequestError(
            f"a prompt has {found} image tokens, and its {len(images)} images make {wanted}: a "
            "triplet must keep its `images`, and the model its image_processor"
        )
    tokens: list[int] = []
    lag = 0
    for image in images:
        start = ids.index(image_token, len(tokens))
        end = start + image.slots[-1] + 1
        tokens += [_image_tokens.number(id, lag) for id in ids[len(tokens) : end]]
        if any(ids[start + slot] != image_token for slot in image.slots):
            raise RequestError("a prompt's image tokens are not laid out as its images' are")
        for slot in image.slots:
            tokens[start + slot] = _image_tokens.number(slot, lag, image.serial)
        lag += image.lag
    return tokens + [_image_tokens.number(id, lag) for id in ids[len(tokens) :]]


def _sees_ahead(masks: Any) -> set[int]:
    """The tokens that attend to the one after them."""
    found: set[int] = set()
    for mask in masks.values() if isinstance(masks, dict) else [masks]:
        if isinstance(mask, Tensor) and mask.ndim == 4:
            ahead = mask[0, 0].diagonal(1)
            found.update(
                (ahead if ahead.dtype == torch.bool else ahead == 0).nonzero()[:, 0].tolist()
            )
    return found
