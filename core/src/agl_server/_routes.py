"""The server's routes: the store, the gateway, OTLP and metrics, and who may use each."""

import asyncio
import functools
import logging
from collections.abc import Sequence

from aiohttp import web

from agl import UsageError
from agl.plugin import (
    HTTPService,
    RequestError,
    Rollout,
    ServerProtocol,
    StaleAttemptError,
    Store,
    StoredRun,
    capabilities,
    load_plugin,
    plugin_names,
)
from agl_server import _openapi, _otlp_export
from agl_server._metrics import Metrics
from agl_server._outbox import Outbox
from agl_server._switchboard import Switchboard

logger = logging.getLogger("agl")

_NOT_THE_POLICYS = ("agent_error", "timeout", "process_died", "engine_error")


class Routes:
    def __init__(
        self, store: Store, service: HTTPService, webhook: Outbox | None, collector: Outbox | None
    ) -> None:
        self._store = store
        self._service = service
        self._webhook = webhook
        self._collector = collector
        self._metrics = Metrics(store)
        self._switchboard = Switchboard()

    def all(self) -> list[web.RouteDef]:
        guarded, wire, extensions = self._service.guarded, ServerProtocol, _extensions()
        return [
            web.get("/health", functools.partial(_constant, {"status": "ok"})),
            web.get("/openapi.json", functools.partial(_constant, _openapi.document(extensions))),
            web.get("/metrics", guarded(self._scrape)),
            web.get(wire.trainer_route, guarded(self._switchboard.attach)),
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
            return await self._switchboard.forward(claim.rollout.run, request, body)

    async def _store_call(self, request: web.Request) -> web.Response:
        method = request.path.removeprefix(ServerProtocol.store_prefix)
        arguments = ServerProtocol.decode_arguments(
            method, await HTTPService.read_json(request, ServerProtocol.max_store_bytes)
        )
        if not hasattr(self._store, method):
            raise RequestError(f"this server's store has no {method}", "not_implemented", 501)
        run = arguments.get("run", "")
        if method in ("claim", "unfinished") and run.startswith(ServerProtocol.queue_prefix):
            arguments["run"] = (
                self._switchboard.run_on(run.removeprefix(ServerProtocol.queue_prefix)) or run
            )

        async def call() -> object:
            with self._metrics.store_seconds.labels(method).time():
                result = await getattr(self._store, method)(**arguments)
            if method == "expire":
                await self._ended(result, used_up=True)
            elif method == "finish" and result:
                outcome = arguments["outcome"]
                used_up = outcome.retry or outcome.reason in _NOT_THE_POLICYS
                await self._ended([result], used_up=used_up)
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

    async def _ended(self, ids: Sequence[str], *, used_up: bool) -> None:
        if not (ids and (used_up or self._collector)):
            return
        for rollout in await self._store.rollouts(ids):
            if used_up:
                self._alert(rollout)
            if self._collector:
                self._collector.post(functools.partial(self._export, rollout))

    async def _export(self, rollout: Rollout) -> object:
        trajectory = await StoredRun(self._store, rollout.run).trajectory(rollout)
        return _otlp_export.export(rollout, trajectory.spans)

    def _alert(self, rollout: Rollout) -> None:
        error = (rollout.error or "").partition("\n")[0][:500]
        text = f"Rollout {rollout.id} of run {rollout.run} used up its attempts: {rollout.reason}"
        logger.error("%s: %r", text, error)
        self._metrics.alerts.inc()
        # Chat tools render `text` as markup, so the agent's own words stay out of it.
        alert = {"text": text, "run": rollout.run, "rollout": rollout.id}
        alert |= {"reason": rollout.reason, "error": error}
        if self._webhook:
            self._webhook.post(lambda: asyncio.sleep(0, alert))


async def _constant(body: object, request: web.Request) -> web.Response:
    return web.json_response(body)


def _extensions() -> list[capabilities.AddsRoutes]:
    commands = []
    for name in plugin_names("command"):
        try:
            commands.append(load_plugin("command", name)())
        except UsageError as error:
            logger.warning("%s", error)
    return [each for each in commands if isinstance(each, capabilities.AddsRoutes)]
