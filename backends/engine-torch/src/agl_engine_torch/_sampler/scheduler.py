"""Continuous batching: each step gives the next token to every reply in flight."""

import math
import random
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

import torch

from agl.plugin import EngineError, RequestError, TokenRequest
from agl_engine_torch._model.grammar import Constraint
from agl_engine_torch._model.image_tokens import text_after
from agl_engine_torch._model.memory import is_out_of_memory, kv_bytes_per_token
from agl_engine_torch._model.shared import SharedModel
from agl_engine_torch._model.thread import resolve
from agl_engine_torch._model.vision import MultimodalPrompt
from agl_engine_torch._options import TorchOptions
from agl_engine_torch._sampler.cuda_graphs import CUDAGraphs
from agl_engine_torch._sampler.limits import SamplingLimits
from agl_engine_torch._sampler.row_decoder import RowDecoder
from agl_engine_torch._sampler.sampling import SamplingParams, sample_tokens
from agl_engine_torch._sampler.sequence import Sequence
from agl_engine_torch._sampler.tree_decoder import TreeDecoder

Decoder = TreeDecoder | RowDecoder
_TOO_LONG = "one call does not fit in memory: lower context_length, or set quantize=4bit"
_DIVERGED = "the model's output is not finite: its weights have diverged"


@dataclass(eq=False)
class Reply:
    """One of a request's `n` replies, while it is being sampled."""

    request: TokenRequest
    index: int
    sequence: Sequence
    rng: random.Random
    """Its own, so that a reply does not depend on what else is in the batch."""
    constraint: Constraint | None
    encode_images: Callable[[], MultimodalPrompt]
    prompt: MultimodalPrompt | None = None
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    version: int = 0
    done: Future[None] = field(default_factory=Future)

    def has_ended(self) -> bool:
        request = self.request
        if len(self.ids) >= request.max_tokens:
            return True
        may_end = request.on_token is not None and request.on_token(self.index, self.ids)
        return may_end or self.ids[-1] in request.stop_ids


class Scheduler:
    """Runs only on the model's thread."""

    def __init__(self, model: SharedModel, options: TorchOptions) -> None:
        self._model, runner = model, model.runner
        self._replies: list[Reply] = []
        token_bytes, device = kv_bytes_per_token(runner.config, runner.dtype), runner.device.type
        self.limits = SamplingLimits(options, token_bytes, model.device.memory, device)
        use_graphs = device == "cuda" and options.compile is not False
        # Each policy computes different keys and values for the same tokens, so each has a cache.
        self.decoders = {
            policy: TreeDecoder(runner, policy, self.limits, CUDAGraphs(runner, wanted=use_graphs))
            if runner.supports_trees
            else RowDecoder(runner, policy, self.limits)
            for policy in (*runner.adapters, None)
        }

    def add(self, requests: list[Reply]) -> None:
        for reply in requests:
            reply.version = self._model.version
        self._replies += requests

    def in_flight(self) -> int:
        self._replies = [reply for reply in self._replies if not reply.done.done()]
        return len(self._replies)

    def step(self) -> None:
        for policy in {reply.request.policy for reply in self._replies}:
            replies = [reply for reply in self._replies if reply.request.policy == policy]
            try:
                _step(self.decoders[policy], replies)
            except Exception as error:
                self._recover(self.decoders[policy], replies, error)

    def clear_cache(self) -> None:
        for decoder in self.decoders.values():
            decoder.clear()

    def _recover(self, decoder: Decoder, replies: list[Reply], error: Exception) -> None:
        held = decoder.tokens_held
        decoder.clear()  # the failed pass may have claimed slots that it never filled
        for reply in replies:
            reply.sequence.slots = []
            if not is_out_of_memory(error):
                resolve(reply.done, error)
        if is_out_of_memory(error) and not self.limits.shrink(len(replies), held):
            resolve(replies[0].done, EngineError(_TOO_LONG))


@torch.inference_mode()
def _step(decoder: Decoder, replies: list[Reply]) -> None:
    """Gives a token to each reply that is ready for one, and resolves those that end."""
    for reply in replies:
        if reply.request.images and not reply.prompt:
            try:
                reply.prompt = reply.encode_images()
            except RequestError as error:
                return resolve(reply.done, error)
            reply.sequence.tokens = list(reply.prompt.tokens)
    output = decoder.step([reply.sequence for reply in replies])
    ready: dict[Reply, SamplingParams] = {}
    for reply in replies:
        if (row := output.rows.get(reply.sequence)) is None:
            continue
        try:
            forbidden = reply.constraint.forbidden() if reply.constraint else None
        except RequestError as error:
            resolve(reply.done, error)
            continue
        temperature, top_p = reply.request.temperature, reply.request.top_p
        ready[reply] = SamplingParams(row, temperature, top_p, forbidden, reply.rng.random())
    sampled = sample_tokens(output.logits, list(ready.values())) if ready else []
    for reply, (token, logprob) in zip(ready, sampled, strict=True):
        if not math.isfinite(logprob):
            resolve(reply.done, EngineError(_DIVERGED))
            continue
        reply.sequence.tokens.append(text_after(reply.sequence.tokens[-1], token))
        reply.ids.append(token)
        reply.logprobs.append(logprob)
        if reply.has_ended():
            resolve(reply.done, None)
        elif reply.constraint:
            reply.constraint.advance(token)
