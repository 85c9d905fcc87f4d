"""Posts JSON to the user's own services, without ever holding up a rollout."""

import asyncio
import contextlib
import logging
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any

import aiohttp

from agl._errors import AGLError, UsageError

logger = logging.getLogger("agl")

_WAITING = 10_000
_TRIES = 3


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
        async with aiohttp.ClientSession(headers=self._headers, timeout=timeout) as session:
            senders = [asyncio.create_task(self._send(session)) for _ in range(4)]
            try:
                yield self
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._queue.join(), 5)
            finally:
                for sender in senders:
                    sender.cancel()
                await asyncio.gather(*senders, return_exceptions=True)

    async def _send(self, session: aiohttp.ClientSession) -> None:
        while make_body := await self._queue.get():
            problem = None
            for tries in range(_TRIES):
                await asyncio.sleep(tries)
                try:
                    body = await make_body()
                    async with session.post(self._url, json=body, allow_redirects=False) as reply:
                        problem = None if reply.status < 300 else f"HTTP {reply.status}"
                except (
                    aiohttp.ClientError,
                    TimeoutError,
                    ValueError,
                    OverflowError,
                    AGLError,
                ) as error:
                    problem = type(error).__name__
                if not problem:
                    self._failing = False
                    break
            if problem:
                self._fail(problem)
            self._queue.task_done()

    def _fail(self, problem: str) -> None:
        if not self._failing:
            logger.warning("Messages for %s are being dropped: %s", self._flag, problem)
        self._failing = True
