"""Gives the next token to every reply in flight."""

import math
import random
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

import torch

from agl.plugin import EngineError, RequestError
from agl_engine_torch._cursor import Cursor
from agl_engine_torch._draw import Draw, draw
from agl_engine_torch._grammar import Constraint
from agl_engine_torch._image_tokens import following
from agl_engine_torch._row_decoder import RowDecoder
from agl_engine_torch._sight import Seen
from agl_engine_torch._tree_decoder import TreeDecoder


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
    look: Callable[[], Seen] | None = None
    """For a prompt with images: encodes them, on the model's thread."""
    seen: Seen | None = None
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    version: int = 0
    done: Future[None] = field(default_factory=Future)
    queue: tuple[float, float | None] = field(default_factory=lambda: (0.0, time.monotonic()))
    """The seconds of its earlier waits, and when this one began."""

    def waited(self, now: float) -> float:
        seconds, since = self.queue
        return seconds if since is None else seconds + max(0.0, now - since)


@torch.inference_mode()
def advance(
    decoder: TreeDecoder | RowDecoder, replies: list[Reply]
) -> dict[Reply, Exception | None]:
    """Give a token to each reply that is ready for one. Returns those that ended, and any error."""
    for reply in replies:
        if reply.look and not reply.seen:
            try:
                reply.seen = reply.look()
            except RequestError as error:
                return {reply: error}
            reply.cursor.tokens = list(reply.seen.tokens)
    began, step = time.monotonic(), decoder.step([reply.cursor for reply in replies])
    ended: dict[Reply, Exception | None] = {}
    draws: dict[Reply, Draw] = {}
    for reply in replies:
        reply.queue = reply.waited(began), None if reply.cursor in step.served else began
        if (row := step.rows.get(reply.cursor)) is None:
            continue
        try:
            forbidden = reply.constraint.forbidden() if reply.constraint else None
        except RequestError as error:
            ended[reply] = error
            continue
        draws[reply] = Draw(row, reply.temperature, reply.top_p, forbidden, reply.draws.random())
    drawn = draw(step.logits, list(draws.values())) if draws else []
    for reply, (token, logprob) in zip(draws, drawn, strict=True):
        if not math.isfinite(logprob):
            ended[reply] = EngineError(
                "the model's output is not finite: its weights have diverged"
            )
            continue
        reply.cursor.tokens.append(following(reply.cursor.tokens[-1], token))
        reply.ids.append(token)
        reply.logprobs.append(logprob)
        if len(reply.ids) >= reply.max_tokens or reply.stopped(reply.ids):
            ended[reply] = None
        elif reply.constraint:
            reply.constraint.advance(token)
    return ended
