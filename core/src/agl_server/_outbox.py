"""Posts JSON to the user's own services, without ever holding up a rollout."""

import asyncio
import contextlib
import logging
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any

import aiohttp

from agl import AGLError, UsageError
from agl.plugin import TransientError, background_tasks, retrying

logger = logging.getLogger("agl")

_WAITING = 10_000
_RETRIES = 2
_PASSING = (aiohttp.ClientError, TimeoutError, ValueError, OverflowError, AGLError)


class Outbox:
    """Its URL may be a secret, so messages give its flag."""

    def __init__(self, flag: str, url: str, headers: Mapping[str, str] | None = None) -> None:
        if not re.match(r"https?://[^/]", url):
            raise UsageError(f"{flag} must be an http or https URL")
        self._flag, self._url, self._headers = flag, url, headers
        self._queue: asyncio.Queue[Callable[[], Awaitable[Any]]] = asyncio.Queue(_WAITING)
        self._failing = False

    def post(self, make_body: Callable[[], Awaitable[Any]]) -> None:
        try:
            self._queue.put_nowait(make_body)
        except asyncio.QueueFull:
            self._fail("it cannot keep up")

    @contextlib.asynccontextmanager
    async def sending(self) -> AsyncIterator["Outbox"]:
        timeout = aiohttp.ClientTimeout(total=10)
        async with (
            aiohttp.ClientSession(headers=self._headers, timeout=timeout) as session,
            background_tasks() as spawn,
        ):
            for _ in range(4):
                spawn(self._send(session))
            try:
                yield self
            finally:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._queue.join(), 5)

    async def _send(self, session: aiohttp.ClientSession) -> None:
        while make_body := await self._queue.get():
            try:
                await retrying(_PASSING, retries=_RETRIES)(self._post_once, session, make_body)
                self._failing = False
            except _PASSING as error:
                self._fail(
                    str(error) if isinstance(error, TransientError) else type(error).__name__
                )
            self._queue.task_done()

    async def _post_once(
        self, session: aiohttp.ClientSession, make_body: Callable[[], Awaitable[Any]]
    ) -> None:
        async with session.post(self._url, json=await make_body(), allow_redirects=False) as reply:
            if reply.status >= 300:
                raise TransientError(f"HTTP {reply.status}")

    def _fail(self, problem: str) -> None:
        if not self._failing:
            logger.warning("Messages for %s are being dropped: %s", self._flag, problem)
        self._failing = True
