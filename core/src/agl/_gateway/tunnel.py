"""The trainer's end of the WebSocket over which the server forwards its run's model calls.

The trainer connects, so it needs no open port. It passes each call to its own gateway.
"""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Callable
from typing import Any

import aiohttp

from agl._contracts.background import background_tasks
from agl._contracts.errors import AGLError, StoreUnavailableError, UsageError
from agl._contracts.retries import retrying
from agl._gateway.http import passed_on
from agl._storage.http_store import Address

ROUTE = "/v1/engine"


@contextlib.asynccontextmanager
async def tunneled(
    server: str, run: str, queue: str | None, gateway: str, fail: Callable[[AGLError], None]
) -> AsyncIterator[None]:
    address, query = Address(server), {"run": run, "queue": queue or ""}
    timeout = aiohttp.ClientTimeout(sock_connect=10)
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:

        async def connect() -> aiohttp.ClientWebSocketResponse:
            try:
                return await session.ws_connect(
                    address.url + ROUTE,
                    params=query,
                    headers=address.headers,
                    heartbeat=30,
                    max_msg_size=0,
                )
            except aiohttp.WSServerHandshakeError as error:
                if error.status == 409:
                    raise UsageError(
                        f"another run is training on the queue {queue!r} of {address.url}: "
                        "give this one and its runners another --queue"
                    ) from None
                if isinstance(address.refusal(error.status, b""), StoreUnavailableError):
                    raise
                raise UsageError(
                    f"{address.url}{ROUTE} refuses a WebSocket ({error.status}): check the "
                    "token, and any proxy in between"
                ) from None

        async def connect_retrying() -> aiohttp.ClientWebSocketResponse:
            """Retries forever: if the server stays down, the store's client stops the run."""
            return await retrying((aiohttp.ClientError, TimeoutError), pauses=(0.1, 0.5))(connect)

        async def stay_connected(socket: aiohttp.ClientWebSocketResponse) -> None:
            try:
                while True:
                    await _serve(socket, session, gateway.removesuffix("/v1"))
                    socket = await connect_retrying()
            except AGLError as error:
                fail(error)

        async with background_tasks() as spawn:
            spawn(stay_connected(await connect_retrying()))
            yield


async def _serve(
    socket: aiohttp.ClientWebSocketResponse, session: aiohttp.ClientSession, gateway: str
) -> None:
    calls: dict[int, asyncio.Task[None]] = {}

    async def answer(call: dict[str, Any]) -> None:
        try:
            url, body = gateway + call["path"], call["body"].encode("latin-1")
            async with session.request(
                call["method"], url, data=body, headers=call["headers"]
            ) as got:
                text = (await got.read()).decode("latin-1")
            reply = {"status": got.status, "headers": passed_on(got.headers.items()), "body": text}
            await socket.send_json({"id": call["id"], **reply})
        except (aiohttp.ClientError, ConnectionError):
            await socket.close()  # the relays then repeat every call in flight
        finally:
            calls.pop(call["id"], None)

    try:
        async for frame in socket:
            if frame.type != aiohttp.WSMsgType.TEXT:
                break
            if "path" in (message := json.loads(frame.data)):
                calls[message["id"]] = asyncio.create_task(answer(message))
            elif abandoned := calls.pop(message["id"], None):
                abandoned.cancel()
    finally:
        for task in list(calls.values()):
            task.cancel()
        await socket.close()
