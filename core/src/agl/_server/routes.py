"""The server's routes: the store, the gateway, OTLP and metrics, and who may use each."""

import asyncio
import functools
import logging
from collections.abc import Sequence

from aiohttp import web
from aiohttp.typedefs import Handler

from agl._bodies import MAX_STORE_BYTES, read_json
from agl._dashboard.routes import Dashboard
from agl._dashboard.runs import Runs
from agl._deltas import expanded
from agl._errors import RequestError, StaleAttemptError
from agl._gateway import http
from agl._interfaces import Store
from agl._otlp import receiving, sending
from agl._remote import tunnel, wire
from agl._server import openapi
from agl._server.access import guarded
from agl._server.metrics import Metrics
from agl._server.outbox import Outbox
from agl._server.switchboard import Switchboard
from agl._types import CRASHED, Rollout

logger = logging.getLogger("agl")


class Routes:
    def __init__(
        self, store: Store, token: str | None, webhook: Outbox | None, collector: Outbox | None
    ) -> None:
        self._store = store
        self._token = token
        self._webhook = webhook
        self._collector = collector
        self._metrics = Metrics(store)
        self._switchboard = Switchboard()

    def app(self) -> web.Application:
        app = web.Application(middlewares=[http.errors])
        app.router.add_routes(
            [
                web.get("/health", functools.partial(_constant, {"status": "ok"})),
                web.get("/openapi.json", functools.partial(_constant, openapi.document())),
                web.get("/metrics", self._guarded(self._scrape)),
                web.get(tunnel.ROUTE, self._guarded(self._switchboard.attach)),
                *(
                    web.post(wire.PREFIX + name, self._guarded(self._store_call))
                    for name in wire.METHODS
                ),
                *(
                    web.post(path, self._model_call)
                    for path in (*http.DIALECTS, *http.COUNTING_ROUTES)
                ),
                web.get("/v1/models", self._model_call),
                *Dashboard(Runs(self._store), self._token).routes(),
                web.post(receiving.ROUTE, functools.partial(receiving.over_http, self._store)),
            ]
        )
        return app

    def _guarded(self, handler: Handler) -> Handler:
        return guarded(self._token, handler)

    async def _scrape(self, request: web.Request) -> web.Response:
        return web.Response(
            body=await self._metrics.text(), headers={"Content-Type": "text/plain; version=0.0.4"}
        )

    async def _model_call(self, request: web.Request) -> web.Response:
        claim = await http.authorize(self._store, http.keys_of(request))
        body = await read_json(request)
        with self._metrics.gateway_seconds.time():
            return await self._switchboard.forward(claim.rollout.run, request, body)

    async def _store_call(self, request: web.Request) -> web.Response:
        method = request.path.removeprefix(wire.PREFIX)
        arguments = wire.decode_arguments(method, await read_json(request, MAX_STORE_BYTES))
        run = arguments.get("run", "")
        if method in ("claim", "unfinished") and run.startswith(wire.QUEUE):
            arguments["run"] = self._switchboard.run_on(run.removeprefix(wire.QUEUE)) or run

        async def call() -> object:
            with self._metrics.store_seconds.labels(method).time():
                result = await getattr(self._store, method)(**arguments)
            if method == "expire":
                await self._ended(result, used_up=True)
            elif method == "finish" and result:
                outcome = arguments["outcome"]
                used_up = outcome.retry or outcome.reason in (*CRASHED, "engine_error")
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
        return web.Response(body=wire.encode({"result": result}), content_type="application/json")

    async def _ended(self, ids: Sequence[str], *, used_up: bool) -> None:
        if not (ids and (used_up or self._collector)):
            return
        for rollout in await self._store.rollouts(ids):
            if used_up:
                self._alert(rollout)
            if self._collector:
                self._collector.post(functools.partial(self._export, rollout))

    async def _export(self, rollout: Rollout) -> object:
        spans = await self._store.spans(rollout.attempt_id or "")
        return sending.export(rollout, expanded(spans))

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
