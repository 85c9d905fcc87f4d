"""The server forwards each model call over a WebSocket to the trainer that owns the run."""

import asyncio
import contextlib
import itertools
import json
from dataclasses import dataclass, field
from typing import Any

from aiohttp import WSMsgType, web

from agl.plugin import RequestError, StoreUnavailableError
from agl.serving import ServerProtocol


@dataclass
class _Tunnel:
    socket: web.WebSocketResponse
    queue: str
    waiting: dict[int, asyncio.Future[dict[str, Any] | None]] = field(default_factory=dict)


class Tunnels:
    """Keeps no durable state: after a restart the trainers reconnect."""

    def __init__(self) -> None:
        self._tunnels: dict[str, _Tunnel] = {}
        self._ids = itertools.count()

    def run_on(self, queue: str) -> str | None:
        return next(
            (run for run, tunnel in self._tunnels.items() if queue and tunnel.queue == queue), None
        )

    async def attach(self, request: web.Request) -> web.StreamResponse:
        run, queue = request.query.get("run", ""), request.query.get("queue", "")
        socket = web.WebSocketResponse(
            heartbeat=30, max_msg_size=ServerProtocol.max_store_bytes, compress=False
        )
        if not (run and socket.can_prepare(request)):
            raise RequestError("this route is a trainer's WebSocket, and needs its `run`")
        if self.run_on(queue) not in (None, run):
            raise RequestError("another run is training on this queue", "queue_taken", 409)
        await socket.prepare(request)
        tunnel = self._tunnels[run] = _Tunnel(socket, queue)
        try:
            async for frame in socket:
                if frame.type != WSMsgType.TEXT:
                    break
                reply = json.loads(frame.data)
                if (waiter := tunnel.waiting.get(reply["id"])) and not waiter.done():
                    waiter.set_result(reply)
        finally:
            if self._tunnels.get(run) is tunnel:
                del self._tunnels[run]
            for waiter in tunnel.waiting.values():
                if not waiter.done():
                    waiter.set_result(None)
        return socket

    async def forward(self, run: str, request: web.Request, body: bytes) -> web.Response:
        tunnel, id, reply = self._tunnels.get(run), next(self._ids), None
        if tunnel:
            tunnel.waiting[id] = asyncio.get_running_loop().create_future()
            call = {"id": id, "method": request.method, "path": request.path}
            call |= {
                "headers": ServerProtocol.passed_on(request.headers.items()),
                "body": body.decode("latin-1"),
            }
            try:
                with contextlib.suppress(ConnectionError):
                    await tunnel.socket.send_json(call)
                    reply = await tunnel.waiting[id]
            except asyncio.CancelledError:  # the agent hung up
                with contextlib.suppress(ConnectionError):
                    await tunnel.socket.send_json({"id": id})
                raise
            finally:
                del tunnel.waiting[id]
        if reply is None:
            raise StoreUnavailableError("this run's trainer is not connected")
        return web.Response(
            body=reply["body"].encode("latin-1"), status=reply["status"], headers=reply["headers"]
        )
