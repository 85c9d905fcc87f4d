"""The server's end of each trainer's line. A model call goes to the trainer of its run."""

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
class _Line:
    socket: web.WebSocketResponse
    queue: str
    waiting: dict[int, asyncio.Future[dict[str, Any] | None]] = field(default_factory=dict)


class Switchboard:
    """Holds nothing that matters: after a restart the trainers dial again."""

    def __init__(self) -> None:
        self._lines: dict[str, _Line] = {}
        self._ids = itertools.count()

    def run_on(self, queue: str) -> str | None:
        return next(
            (run for run, line in self._lines.items() if queue and line.queue == queue), None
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
        line = self._lines[run] = _Line(socket, queue)
        try:
            async for frame in socket:
                if frame.type != WSMsgType.TEXT:
                    break
                reply = json.loads(frame.data)
                if (waiter := line.waiting.get(reply["id"])) and not waiter.done():
                    waiter.set_result(reply)
        finally:
            if self._lines.get(run) is line:
                del self._lines[run]
            for waiter in line.waiting.values():
                if not waiter.done():
                    waiter.set_result(None)
        return socket

    async def forward(self, run: str, request: web.Request, body: bytes) -> web.Response:
        line, id, reply = self._lines.get(run), next(self._ids), None
        if line:
            line.waiting[id] = asyncio.get_running_loop().create_future()
            call = {"id": id, "method": request.method, "path": request.path}
            call |= {
                "headers": ServerProtocol.passed_on(request.headers.items()),
                "body": body.decode("latin-1"),
            }
            try:
                with contextlib.suppress(ConnectionError):
                    await line.socket.send_json(call)
                    reply = await line.waiting[id]
            except asyncio.CancelledError:  # the agent hung up
                with contextlib.suppress(ConnectionError):
                    await line.socket.send_json({"id": id})
                raise
            finally:
                del line.waiting[id]
        if reply is None:
            raise StoreUnavailableError("this run's trainer is not connected")
        return web.Response(
            body=reply["body"].encode("latin-1"), status=reply["status"], headers=reply["headers"]
        )
