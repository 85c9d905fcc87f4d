"""The `http` store: a client of `agl serve`. Its token is the URL's password, or AGL_TOKEN."""

import json
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

import aiohttp

from agl._contracts.errors import (
    AGLError,
    RequestError,
    StaleAttemptError,
    StoreUnavailableError,
    UsageError,
    describe,
)
from agl._contracts.rollouts import Rollout
from agl._contracts.trajectories import Span
from agl._storage import wire
from agl._storage.opening import TOKEN_VARIABLE, http_url, with_password, without_password

_BATCH_BYTES = 8 * 2**20
_ERRORS = {"stale_attempt": StaleAttemptError, "not_found": KeyError}


class Address:
    def __init__(self, url: str) -> None:
        if not (parts := http_url(with_password(url))):
            raise UsageError("the server must be a URL, such as http://localhost:4747")
        self.url = without_password(url).rstrip("/")
        token = unquote(parts.password or "")
        if not (token.isascii() and token.isprintable()):
            raise UsageError(
                f"the token holds a line break or a letter that is not ASCII: see {TOKEN_VARIABLE}"
            )
        self.headers = {"Authorization": f"Bearer {token}"} if token else {}

    def refusal(self, status: int, body: bytes) -> Exception:
        try:
            error = json.loads(body)["error"]
            message, code = str(error["message"]), error["code"]
        except (ValueError, LookupError, TypeError):
            message, code = f"HTTP {status}", None
        if status in (429, 502, 503, 504):
            return StoreUnavailableError(f"the server at {self.url} is not ready ({message})")
        if status == 401:
            return UsageError(f"the server at {self.url} wants its token: set {TOKEN_VARIABLE}")
        if status == 413:
            return RequestError(message, code or "body_too_large", status)
        if code is None:
            return UsageError(f"{self.url} is no AGL server ({message}): start one with agl serve")
        return _ERRORS.get(code, AGLError)(message)


class HTTPStore:
    def __init__(self, url: str) -> None:
        self._address = Address(url)

    async def open(self) -> None:
        timeout = aiohttp.ClientTimeout(sock_connect=10, sock_read=120)
        headers = {"Content-Type": "application/json", **self._address.headers}
        self._session = aiohttp.ClientSession(headers=headers, timeout=timeout)
        try:
            await self._call("runs", limit=1)
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        await self._session.close()

    async def enqueue(self, rollouts: Sequence[Rollout]) -> None:
        await self._in_batches("enqueue", "rollouts", rollouts)

    async def add_spans(self, attempt_id: str, spans: Sequence[Span]) -> None:
        await self._in_batches("add_spans", "spans", spans, attempt_id=attempt_id)

    def __getattr__(self, method: str) -> Any:
        if method not in wire.METHODS:
            raise AttributeError(method)
        names = wire.arguments_of(method).model_fields
        return lambda *args, **kwargs: self._call(
            method, **dict(zip(names, args, strict=False)), **kwargs
        )

    async def _in_batches(self, method: str, name: str, items: Sequence[Any], **rest: Any) -> None:
        body = wire.encode({name: items, **rest})
        if len(body) <= _BATCH_BYTES or len(items) == 1:
            return await self._post(method, body)
        for half in (items[: len(items) // 2], items[len(items) // 2 :]):
            await self._in_batches(method, name, half, **rest)

    async def _call(self, method: str, /, **arguments: Any) -> Any:
        return await self._post(method, wire.encode(arguments))

    async def _post(self, method: str, body: bytes) -> Any:
        address = self._address
        try:
            url = address.url + wire.PREFIX + method
            async with self._session.post(url, data=body, allow_redirects=False) as response:
                reply = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            message = f"the server at {address.url} does not answer ({describe(error)})"
            raise StoreUnavailableError(message) from None
        try:
            if response.status == 200:
                return wire.result_of(method).validate_python(json.loads(reply)["result"])
        except (ValueError, LookupError, TypeError):
            pass
        raise address.refusal(response.status, reply)
