"""Posts ended rollouts to the user's own service, at least once, in the background."""

import asyncio
import contextlib
import logging
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import aiohttp

from agl import AGLError, UsageError
from agl.plugin import Rollout, Store, TransientError
from agl.serving import background_tasks
from agl_server._journal import Journal

logger = logging.getLogger("agl")

_SENDERS = 4
_SWEEP_SECONDS = 30.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0
_BAD_MESSAGE = (400, 413, 422)


@dataclass(frozen=True)
class Destination:
    """Its URL may be a secret, so logs and the store know it by its flag."""

    flag: str
    url: str
    wants: Callable[[Rollout], bool]
    body_of: Callable[[Store, Rollout], Awaitable[Any]]
    headers: Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        if not re.match(r"https?://[^/]", self.url):
            raise UsageError(f"{self.flag} must be an http or https URL")


class Outbox:
    """A rollout enters the journal when it is claimed, so a kill loses no message."""

    def __init__(self, store: Store, destination: Destination) -> None:
        self._store = store
        self._to = destination
        self._journal = Journal(store, f"agl.outbox.{destination.flag.lstrip('-')}")
        self._queue: asyncio.Queue[str] = asyncio.Queue()
        self._queued: set[str] = set()
        self._is_failing = False

    async def watch(self, ids: Sequence[str]) -> None:
        await self._journal.add(ids)

    async def ended(self, ids: Sequence[str]) -> None:
        await self.watch(ids)  # it may have been claimed from a server with no outbox
        for id in ids:
            self._enqueue(id)

    @contextlib.asynccontextmanager
    async def sending(self) -> AsyncIterator["Outbox"]:
        await self._journal.load()
        timeout = aiohttp.ClientTimeout(total=10)
        async with (
            aiohttp.ClientSession(headers=self._to.headers, timeout=timeout) as session,
            background_tasks() as spawn,
        ):
            spawn(self._sweep())
            for _ in range(_SENDERS):
                spawn(self._send(session))
            try:
                yield self
            finally:
                with contextlib.suppress(TimeoutError):  # or else the next server repeats them
                    await asyncio.wait_for(self._queue.join(), 0 if self._is_failing else 5)

    def _enqueue(self, id: str) -> None:
        if id not in self._queued:
            self._queued.add(id)
            self._queue.put_nowait(id)

    async def _sweep(self) -> None:
        """Finds what waited through a restart, was cancelled, or ended as the store went down."""
        while True:
            with contextlib.suppress(AGLError):
                for id in self._journal.ids:
                    if id not in self._queued and await self._is_over(id) and id in self._journal:
                        self._enqueue(id)
            await self._journal.save()
            await asyncio.sleep(_SWEEP_SECONDS)

    async def _is_over(self, id: str) -> bool:
        try:
            return (await self._store.rollouts([id]))[0].status not in ("queued", "running")
        except KeyError:
            return True

    async def _send(self, session: aiohttp.ClientSession) -> None:
        pause = _FIRST_PAUSE
        while True:
            id = await self._queue.get()
            try:
                await self._post(session, id)
            except (aiohttp.ClientError, TimeoutError, AGLError) as error:
                if not self._is_failing:
                    cause = error if isinstance(error, TransientError) else type(error).__name__
                    logger.warning("Messages for %s are waiting: %s", self._to.flag, cause)
                self._is_failing = True
                await asyncio.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
                self._queue.put_nowait(id)  # at the back, in case the fault is this message's
            else:
                pause = _FIRST_PAUSE
                self._queued.remove(id)
                self._journal.remove(id)
                await self._journal.save()
            self._queue.task_done()

    async def _post(self, session: aiohttp.ClientSession, id: str) -> None:
        """Returns if the message is delivered or can never be. Raises if a retry may work."""
        try:
            (rollout,) = await self._store.rollouts([id])
            if rollout.status == "cancelled" or not self._to.wants(rollout):
                return
            body = await self._to.body_of(self._store, rollout)
        except (KeyError, ValueError, OverflowError) as error:
            logger.error("Rollout %s cannot be sent to %s: %r", id, self._to.flag, error)
            return
        async with session.post(self._to.url, json=body, allow_redirects=False) as reply:
            if reply.status in _BAD_MESSAGE:
                logger.error("%s refused rollout %s: HTTP %d", self._to.flag, id, reply.status)
            elif reply.status >= 300:
                raise TransientError(f"HTTP {reply.status}")
        self._is_failing = False
