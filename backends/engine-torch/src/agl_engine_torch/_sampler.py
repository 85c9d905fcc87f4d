"""Draws the next token of every reply in flight, in one batch."""

import random
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

import torch

from agl.plugin import EngineError, RequestError
from agl_engine_torch._decoders import Cursor, RowDecoder, TreeDecoder
from agl_engine_torch._grammar import Constraint


@dataclass(eq=False)
class Reply:
    cursor: Cursor
    policy: str | None
    max_tokens: int
    temperature: float
    top_p: float
    draws: random.Random
    """Its own, so that a reply does not depend on what else is in the batch."""
    stopped: Callable[[list[int]], bool]
    constraint: Constraint | None
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    version: int = 0
    done: Future[None] = field(default_factory=Future)


@torch.inference_mode()
def advance(
    decoder: TreeDecoder | RowDecoder, replies: list[Reply]
) -> dict[Reply, Exception | None]:
    """Give a token to each reply that is ready for one. Returns those that ended, and any error."""
    logits, rows = decoder.step([reply.cursor for reply in replies])
    logits = logits.cpu()
    ended: dict[Reply, Exception | None] = {}
    for reply in replies:
        if reply.cursor not in rows:
            continue
        try:
            token, logprob = _draw(logits[rows[reply.cursor]], reply)
        except (RequestError, EngineError) as error:
            ended[reply] = error
            continue
        reply.cursor.tokens.append(token)
        reply.ids.append(token)
        reply.logprobs.append(logprob)
        if len(reply.ids) >= reply.max_tokens or reply.stopped(reply.ids):
            ended[reply] = None
        elif reply.constraint:
            reply.constraint.advance(token)
    return ended


def _draw(logits: torch.Tensor, reply: Reply) -> tuple[int, float]:
    if reply.constraint:
        logits = logits.masked_fill(reply.constraint.forbidden(), -torch.inf)
    if reply.temperature not in (0, 1):  # a greedy choice reports the model's own probability
        logits = logits / reply.temperature
    logprobs = logits.log_softmax(-1)
    if logprobs[0].isnan():
        raise EngineError("the model's output is not finite: its weights have diverged")
    if reply.temperature == 0:
        token = int(logprobs.numpy().argmax())
    else:
        weights = logprobs.exp()
        if reply.top_p < 1:
            ranked, order = weights.sort(descending=True)
            weights[order[1:][ranked.cumsum(0)[:-1] >= reply.top_p]] = 0
        bounds = weights.cumsum(0, dtype=torch.float64).numpy()
        token = int(bounds.searchsorted(reply.draws.random() * bounds[-1], side="right"))
    return token, float(logprobs[token])
