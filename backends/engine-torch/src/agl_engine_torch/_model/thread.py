"""The one thread that touches the model. Work starts in the order that it arrived."""

import asyncio
import contextlib
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import Any, Protocol, TypeVar

from agl_engine_torch._model.cores import FreeCores

T = TypeVar("T")
_Job = tuple[Callable[[], Any] | None, Future[Any]]
_MAX_IN_FLIGHT = 256


class Scheduler(Protocol):
    """The sampler's work, which the thread advances whenever no job is running."""

    def add(self, requests: list[Any]) -> None: ...

    def in_flight(self) -> int: ...

    def step(self) -> None: ...

    def clear_cache(self) -> None: ...


class ModelThread:
    def __init__(self) -> None:
        self.scheduler: Scheduler | None = None
        self.busy_seconds = 0.0
        self.cores = FreeCores()
        self._inbox: queue.SimpleQueue[list[Any] | _Job] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="agl-torch", daemon=True).start()

    def schedule(self, requests: list[Any]) -> None:
        """Hands them to the scheduler together, so that they sample from one version."""
        self._inbox.put(requests)

    async def run(self, job: Callable[[], T]) -> T:
        """A job runs alone: earlier requests finish first, and later ones wait for it."""
        self._inbox.put((job, done := Future()))
        return await asyncio.wrap_future(done)

    async def close(self) -> None:
        self._inbox.put((None, done := Future()))
        await asyncio.wrap_future(done)

    def _serve(self) -> None:
        while True:
            job, done = self._sample_until_job()
            if job is None:
                self.cores.restore()
                return resolve(done, None)
            try:
                resolve(done, self._timed(job))
            except Exception as error:
                resolve(done, error)
            del job, done  # they may hold tensors, and the next job may be long in coming

    def _sample_until_job(self) -> _Job:
        """Returns once a job has arrived, and the requests before it have finished."""
        job = None
        while True:
            in_flight = self.scheduler.in_flight() if self.scheduler else 0
            if not job and in_flight < _MAX_IN_FLIGHT and not (in_flight and self._inbox.empty()):
                if isinstance(item := self._inbox.get(), tuple):
                    job = item
                elif self.scheduler:
                    self.scheduler.add(item)
            elif self.scheduler and in_flight:
                self._timed(self.scheduler.step)
            elif job:
                return job

    def _timed(self, work: Callable[[], T]) -> T:
        self.cores.adjust()
        started = time.monotonic()
        result = work()
        self.busy_seconds += time.monotonic() - started
        return result


def resolve(future: Future[Any], result: Any) -> None:
    with contextlib.suppress(InvalidStateError):  # its caller has cancelled it
        if isinstance(result, Exception):
            future.set_exception(result)
        else:
            future.set_result(result)
