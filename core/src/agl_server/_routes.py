"""The server's routes: the store, the gateway, OTLP and metrics, and who may use each."""

import asyncio
import functools
import logging
from collections.abc import Sequence

from aiohttp import web

from agl import UsageError
from agl.plugin import RequestError, StaleAttemptError, Store, load_plugin, plugin_names
from agl.serving import AddsRoutes, HTTPService, ServerProtocol
from agl_server import _alerts, _openapi
from agl_server._metrics import Metrics
from agl_server._outbox import Outbox
from agl_server._tunnels import Tunnels

logger = logging.getLogger("agl")


class Routes:
    def __init__(self, store: Store, service: HTTPService, *outboxes: Outbox) -> None:
        self._store = store
        self._service = service
        self._outboxes = outboxes
        self._metrics = Metrics(store)
        self._tunnels = Tunnels()

    def all(self) -> list[web.RouteDef]:
        guarded, wire, extensions = self._service.guarded, ServerProtocol, _extensions()
        return [
            web.get("/health", functools.partial(_constant, {"status": "ok"})),
            web.get("/openapi.json", functools.partial(_constant, _openapi.document(extensions))),
            web.get("/metrics", guarded(self._scrape)),
            web.get(wire.trainer_route, guarded(self._tunnels.attach)),
            *(
                web.post(wire.store_prefix + name, guarded(self._store_call))
                for name in wire.store_methods
            ),
            *(web.post(path, self._model_call) for path in wire.model_routes),
            web.get("/v1/models", self._model_call),
            web.post(wire.traces_route, functools.partial(wire.receive_traces, self._store)),
            *(route for each in extensions for route in each.routes(self._store, self._service)),
        ]

    async def _scrape(self, request: web.Request) -> web.Response:
        return web.Response(
            body=await self._metrics.text(), headers={"Content-Type": "text/plain; version=0.0.4"}
        )

    async def _model_call(self, request: web.Request) -> web.Response:
        claim = await ServerProtocol.authorize(self._store, request)
        body = await HTTPService.read_json(request)
        with self._metrics.gateway_seconds.time():
            return await self._tunnels.forward(claim.rollout.run, request, body)

    async def _store_call(self, request: web.Request) -> web.Response:
        method = request.path.removeprefix(ServerProtocol.store_prefix)
        arguments = ServerProtocol.decode_arguments(
            method, await HTTPService.read_json(request, ServerProtocol.max_store_bytes)
        )
        run = arguments.get("run", "")
        if method in ("claim", "unfinished") and run.startswith(ServerProtocol.queue_prefix):
            arguments["run"] = (
                self._tunnels.run_on(run.removeprefix(ServerProtocol.queue_prefix)) or run
            )

        async def call() -> object:
            with self._metrics.store_seconds.labels(method).time():
                result = await getattr(self._store, method)(**arguments)
            if method == "claim" and result:
                for outbox in self._outboxes:
                    await outbox.watch([claim.rollout.id for claim in result])
            elif method == "expire" and result:
                await self._ended(result)
            elif method == "finish" and result:
                await self._ended([result], has_failed=bool(arguments["outcome"].reason))
            return result

        # A write and its alert go through even if the caller dies.
        running = asyncio.ensure_future(call())
        running.add_done_callback(lambda done: done.cancelled() or done.exception())
        try:
            result = await asyncio.shield(running)
        except StaleAttemptError as error:
            raise RequestError(str(error), "stale_attempt", 409) from None
        except KeyError as error:
            raise RequestError(str(error.args[0]), "not_found", 404) from None
        return web.Response(
            body=ServerProtocol.encode({"result": result}), content_type="application/json"
        )

    async def _ended(self, ids: Sequence[str], *, has_failed: bool = True) -> None:
        for outbox in self._outboxes:
            await outbox.ended(ids)
        for rollout in await self._store.rollouts(ids) if has_failed else ():
            if _alerts.is_given_up(rollout):
                alert = _alerts.alert(rollout)
                logger.error("%s: %r", alert["text"], alert["error"])
                self._metrics.alerts.inc()


async def _constant(body: object, request: web.Request) -> web.Response:
    return web.json_response(body)


def _extensions() -> list[AddsRoutes]:
    commands = []
    for name in plugin_names("command"):
        try:
            commands.append(load_plugin("command", name)())
        except UsageError as error:
            logger.warning("%s", error)
    return [each for each in commands if isinstance(each, AddsRoutes)]
