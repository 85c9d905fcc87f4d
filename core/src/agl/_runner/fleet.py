"""Keeps as many runners as the queue calls for, wherever they run."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable
from typing import Protocol

from agl._contracts.background import background_tasks
from agl._contracts.errors import AGLError
from agl._contracts.executor import RunnerSpec
from agl._contracts.store import StoreReader
from agl._storage.opening import MAX_OUTAGE_SECONDS, open_store, with_retries

logger = logging.getLogger("agl")

_POLL_SECONDS = 0.5
_FAILED_STARTS = 5


class RunnerHandle(Protocol):
    """One runner, as its executor holds it."""

    async def start(self) -> None:
        """Return once the agent is loaded. Raises UsageError if it cannot be."""
        ...

    async def wait(self) -> None:
        """Return when it has ended or hung. Raises AGLError if another would fail as it did."""
        ...

    async def drain(self) -> None:
        """Have it finish the attempts in hand, and end."""
        ...

    async def stop(self) -> None: ...


class Fleet:
    """An executor that starts, scales and replaces runners. `launch` makes one."""

    def __init__(
        self, spec: RunnerSpec, bounds: tuple[int, int], launch: Callable[[], RunnerHandle]
    ) -> None:
        self._spec = spec
        self._fewest, self._most = bounds
        self._launch = launch
        self._all: set[RunnerHandle] = set()
        self._working: list[RunnerHandle] = []
        self._failed_starts = 0

    async def start(self) -> None:
        # At least one, to check that the agent loads.
        starts = [self._add().start() for _ in range(max(self._fewest, 1))]
        for result in await asyncio.gather(*starts, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result

    async def watch(self) -> None:
        async with contextlib.AsyncExitStack() as stack:
            spawn = await stack.enter_async_context(background_tasks())
            for runner in self._working:
                spawn(self._supervise(runner, started=True))
            store = None
            if self._fewest < self._most:
                store = with_retries(await open_store(self._spec.store, wait=MAX_OUTAGE_SECONDS))
                stack.push_async_callback(store.close)
            needed_at = time.monotonic()
            while True:
                wanted = await self._wanted(store)
                if wanted >= len(self._working):
                    needed_at = time.monotonic()
                while len(self._working) < wanted:
                    spawn(self._supervise(self._add(), started=False))
                # Scale down only after a delay: the queue is empty during every gradient step.
                while (
                    len(self._working) > wanted
                    and time.monotonic() - needed_at > 2 * self._spec.lease
                ):
                    await self._working.pop().drain()
                await asyncio.sleep(_POLL_SECONDS)

    async def stop(self) -> None:
        await asyncio.gather(*(runner.stop() for runner in self._all))

    async def _wanted(self, store: StoreReader | None) -> int:
        waiting = await store.unfinished(self._spec.run) if store else 0
        return max(self._fewest, min(self._most, math.ceil(waiting / self._spec.concurrency)))

    def _add(self) -> RunnerHandle:
        self._working.append(runner := self._launch())
        self._all.add(runner)
        return runner

    async def _supervise(self, runner: RunnerHandle, *, started: bool) -> None:
        try:
            if not started:
                await runner.start()
        except AGLError:  # it may just have been killed
            self._failed_starts += 1
            if self._failed_starts >= _FAILED_STARTS:
                raise
        else:
            self._failed_starts = 0
            await runner.wait()
        await runner.stop()
        self._all.remove(runner)
        if runner in self._working:
            self._working.remove(runner)
            logger.warning("Replacing a runner that died or hung")
