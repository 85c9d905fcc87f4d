"""Runs the frozen vision encoder once for each image, and gives a prompt its extended ids."""

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from agl.plugin import EngineError, RequestError, Triplet
from agl_engine_torch._layers import attention
from agl_engine_torch._model import image_tokens
from agl_engine_torch._model.image_features import ImageFeatures
from agl_engine_torch._model.packing import Pack
from agl_engine_torch._model.runner import ModelRunner
from agl_engine_torch._model.source import ModelSource
from agl_renderer import Vision

T = TypeVar("T")
_CACHE_BYTES = 2**29
_HANDLED = {"inputs_embeds", "position_ids", "attention_mask"}
_HANDLED |= {"visual_pos_masks", "deepstack_visual_embeds", "cache_position"}


@dataclass(frozen=True)
class MultimodalPrompt:
    tokens: list[int]
    images: list[ImageFeatures]
    """Keeps the features alive while the tokens are in use: the registry holds them weakly."""


class _StopForward(Exception):
    """Ends a pass when it reaches the language model."""


class VisionEncoder:
    def __init__(self, runner: ModelRunner, source: ModelSource) -> None:
        self._runner, self._source, self._vision = runner, source, source.vision
        self.images_encoded = 0
        self._checked = False
        self._alive: WeakValueDictionary[str, ImageFeatures] = WeakValueDictionary()
        self._recent: OrderedDict[str, ImageFeatures] = OrderedDict()
        self._bytes = 0

    def encode(self, ids: list[int], urls: Sequence[str]) -> MultimodalPrompt:
        """Raises RequestError unless the images fill the prompt's placeholder tokens exactly."""
        if not self._vision:
            if urls:
                raise RequestError("a prompt holds an image, and this model takes only text")
            return MultimodalPrompt(ids, [])
        images = [self._features(url) for url in urls]
        return MultimodalPrompt(_extended_ids(ids, images, self._vision.token), images)

    def call_with(self, triplets: Sequence[Triplet], work: Callable[[list[Triplet]], T]) -> T:
        """Gives `work` the triplets with extended ids, and keeps their images alive meanwhile."""
        try:
            prompts = [self.encode(each.prompt_ids, each.images) for each in triplets]
        except RequestError as error:
            raise EngineError(f"a call cannot be trained on: {error}") from None
        pairs = zip(triplets, prompts, strict=True)
        return work([replace(triplet, prompt_ids=prompt.tokens) for triplet, prompt in pairs])

    @functools.cached_property
    def _full_model(self) -> Any:
        return self._source.with_vision_encoder(self._runner.hf_model)

    def _features(self, url: str) -> ImageFeatures:
        key = Vision.digest_of(url)
        features = self._alive[key] = self._alive.get(key) or self._run_encoder(url)
        self._bytes += 0 if self._recent.pop(key, None) else features.size
        self._recent[key] = features
        while self._bytes > _CACHE_BYTES:
            self._bytes -= self._recent.popitem(last=False)[1].size
        return features

    @torch.inference_mode()
    def _run_encoder(self, url: str) -> ImageFeatures:
        """Captures the language model's inputs. The first image gets a full pass, as a check."""
        assert self._vision
        runner, given, logits = self._runner, {}, None
        inputs = self._vision.inputs(url, "Look:\n", "\nWhat is it?")
        ids = inputs.pop("input_ids")[0].tolist()
        inputs.pop("labels", None)

        def take(_: Any, args: Any, arguments: dict[str, Any]) -> None:
            given.update(arguments)
            if self._checked:
                raise _StopForward

        hook = runner.decoder.register_forward_pre_hook(take, with_kwargs=True)
        with hook, contextlib.suppress(_StopForward):
            tensors = {name: value.to(runner.device) for name, value in inputs.items()}
            logits = self._full_forward(ids, use_cache=False, **tensors).logits[0, -1]
        self.images_encoded += 1
        places = [place for place, id in enumerate(ids) if id == self._vision.token]
        features = self._extract_features(given, places)
        runner.images.add(features)
        if logits is not None:
            self._check(_extended_ids(ids, [features], self._vision.token), logits)
        return features

    def _full_forward(self, ids: list[int], **inputs: Any) -> Any:
        """The published model's pass, with its vision encoder and its own attention."""
        runner, model = self._runner, self._runner.hf_model
        model.set_attn_implementation(runner.hf_attention)
        try:
            with runner.autocast(), runner.capturing_hidden_states(slice(-1, None)):
                return self._full_model(input_ids=runner.tensor([ids]), **inputs)
        finally:
            if runner.supports_trees:
                model.set_attn_implementation(attention.NAME)
            if hasattr(model.base_model, "rope_deltas"):  # it would shift the next pass's positions
                model.base_model.rope_deltas = None

    def _extract_features(self, given: dict[str, Any], places: list[int]) -> ImageFeatures:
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
        ahead = _attending_ahead(given.get("attention_mask"))
        if ahead - set(places) or (ahead and not self._runner.supports_trees):
            raise self._refusal("its tokens attend to later ones in a way that AGL does not know")
        return ImageFeatures(
            serial=self.images_encoded % image_tokens.MAX_IMAGES + 1,
            slots=slots,
            embeddings=spread(given["inputs_embeds"][0, places]),
            deepstack=[spread(rows) for rows in given.get("deepstack_visual_embeds") or ()],
            offsets=offsets,
            lag=lag,
            bidirectional=bool(ahead),
        )

    def _check(self, tokens: list[int], expected: Tensor) -> None:
        states = self._runner.packed_hidden_states(Pack.of(tokens), [len(tokens) - 1])
        if not self._runner.logits_agree(self._runner.logits(states)[0], expected):
            raise self._refusal("AGL's pass does not give the model's own output")
        self._checked = True

    def _refusal(self, why: str) -> RequestError:
        name = type(self._runner.hf_model).__name__
        problem = f"the torch engine cannot show images to {name}: {why}"
        return RequestError(problem, "unsupported_content")


def _extended_ids(ids: list[int], images: Sequence[ImageFeatures], image_token: int) -> list[int]:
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
        tokens += [image_tokens.encode(id, lag) for id in ids[len(tokens) : end]]
        if any(ids[start + slot] != image_token for slot in image.slots):
            raise RequestError("a prompt's image tokens are not laid out as its images' are")
        for slot in image.slots:
            tokens[start + slot] = image_tokens.encode(slot, lag, image.serial)
        lag += image.lag
    return tokens + [image_tokens.encode(id, lag) for id in ids[len(tokens) :]]


def _attending_ahead(masks: Any) -> set[int]:
    """The tokens that attend to the one after them."""
    found: set[int] = set()
    for mask in masks.values() if isinstance(masks, dict) else [masks]:
        if isinstance(mask, Tensor) and mask.ndim == 4:
            ahead = mask[0, 0].diagonal(1)
            visible = ahead if ahead.dtype == torch.bool else ahead == 0
            found.update(visible.nonzero()[:, 0].tolist())
    return found
