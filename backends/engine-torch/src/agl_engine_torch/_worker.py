"""The one thread that touches the model. Work starts in the order that it came."""

import asyncio
import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from typing import Any, TypeVar

from agl.plugin import EngineError
from agl_engine_torch._budgets import Budgets, is_out_of_memory
from agl_engine_torch._row_decoder import RowDecoder
from agl_engine_torch._sampler import Reply, advance
from agl_engine_torch._tree_decoder import TreeDecoder

T = TypeVar("T")
_MAX_BATCH = 256
_TOO_LONG = (
    "one call does not fit in this device's memory: lower context_length, or set quantize=4bit"
)


@dataclass
class _Job:
    """Runs alone: after the replies before it have ended, and before those behind it start."""

    work: Callable[[], Any] | None
    done: Future[Any] = field(default_factory=Future)


class Worker:
    def __init__(self) -> None:
        self.decoders: dict[str | None, TreeDecoder | RowDecoder] = {}
        """By policy."""
        self.budgets: Budgets | None = None
        self.version = 0
        self.seconds = 0.0
        """Spent in the model."""
        self._inbox: queue.SimpleQueue[list[Reply] | _Job] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="agl-torch", daemon=True).start()

    async def sample(self, replies: list[Reply]) -> None:
        """The replies of one call start together, and so under one version."""
        self._inbox.put(replies)
        await asyncio.gather(*(asyncio.wrap_future(reply.done) for reply in replies))

    async def run(self, work: Callable[[], T]) -> T:
        return await self._submit(_Job(work))

    async def compute(self, work: Callable[[], T]) -> T:
        return await self.run(self._timed()(work))

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        self.seconds += time.monotonic() - started

    async def close(self) -> None:
        await self._submit(_Job(None))

    async def _submit(self, job: _Job) -> Any:
        self._inbox.put(job)
        return await asyncio.wrap_future(job.done)

    def _serve(self) -> None:
        active: list[Reply] = []
        job = None
        while True:
            while not job and len(active) < _MAX_BATCH and not (active and self._inbox.empty()):
                if isinstance(item := self._inbox.get(), list):
                    for reply in item:
                        reply.version = self.version
                    active += item
                else:
                    job = item
            if active := [reply for reply in active if not reply.done.done()]:
                for policy in {reply.policy for reply in active}:
                    self._advance(policy, [reply for reply in active if reply.policy == policy])
            elif job:
                if job.work is None:
                    self.decoders.clear()
                    return _settle(job.done, None)
                try:
                    _settle(job.done, job.work())
                except Exception as error:
                    _settle(job.done, error)
                job = None

    def _advance(self, policy: str | None, active: list[Reply]) -> None:
        decoder = self.decoders[policy]
        try:
            with self._timed():
                ended = advance(decoder, active)
        except Exception as error:
            held = decoder.tokens_held
            decoder.clear()  # it may name slots that were never filled
            for reply in active:
                reply.cursor.slots = []
            if not (self.budgets and is_out_of_memory(error)):
                ended = dict.fromkeys(active, error)
            elif self.budgets.shrink_sampling(len(active), held):
                return
            else:
                ended = {active[0]: EngineError(_TOO_LONG)}
        for reply, error in ended.items():
            _settle(reply.done, error)


def _settle(future: Future[Any], result: Any) -> None:
    with contextlib.suppress(InvalidStateError):  # its caller has left
        if isinstance(result, Exception):
            future.set_exception(result)
        else:
            future.set_result(result)
