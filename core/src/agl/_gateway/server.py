"""The gateway, on a free loopback port. An attempt's key is its only credential."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator
from urllib.parse import unquote

from aiohttp import web
from aiohttp.typedefs import Handler

from agl._contracts import lessons
from agl._contracts.chat import Completion
from agl._contracts.deltas import expanded
from agl._contracts.errors import AGLError, RequestError, StaleAttemptError
from agl._contracts.images import load_span_images
from agl._contracts.rollouts import Claim
from agl._contracts.store import RunnerStore
from agl._contracts.trajectories import Span
from agl._gateway import http, messages, otlp, stopwatch
from agl._gateway.api import FindCall
from agl._gateway.bodies import read_json
from agl._gateway.recorder import Call, Recorder
from agl._gateway.responding import OnDelta, respond


class Gateway:
    def __init__(self, store: RunnerStore, recorder: Recorder) -> None:
        self._store = store
        self._recorder = recorder

    @contextlib.asynccontextmanager
    async def serving(self) -> AsyncIterator[str]:
        """Yields the base URL for clients."""
        app = web.Application(middlewares=[http.errors, self._note_failure])
        for path in http.APIS:
            app.router.add_post(path, self._answer)
        for path in http.COUNTING_ROUTES:
            app.router.add_post(path, self._count_tokens)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get(stopwatch.ROUTE, self._waited)
        app.router.add_post(otlp.ROUTE, functools.partial(otlp.over_http, self._store))
        async with http.serving(app) as url:
            yield f"{url}/v1"

    async def _models(self, request: web.Request) -> web.Response:
        rollout = (await http.authorize(self._store, http.keys_of(request))).rollout
        model = await self._store.resource(rollout.run, "llm", rollout.resources["llm"])
        return http.model_list([model.value])

    async def _waited(self, request: web.Request) -> web.Response:
        claim = await http.authorize(self._store, http.keys_of(request))
        return web.json_response({"seconds": self._recorder.waited(claim)})

    async def _count_tokens(self, request: web.Request) -> web.Response:
        claim = await http.authorize(self._store, http.keys_of(request))
        parsed = await messages.parse(await read_json(request), self._finder(claim))
        count = await self._recorder.count_tokens(parsed.request)
        return web.json_response({"input_tokens": count})

    def _finder(self, claim: Claim) -> FindCall:
        calls: dict[str, Span] = {}  # read once, since a request may name every earlier call

        async def find_call(call_id: str) -> Span | None:
            if not calls:
                stored = await self._store.spans(claim.attempt.id, "model")
                calls.update(
                    (c.id, c) for c in expanded(await load_span_images(self._store, stored))
                )
            return calls.get(call_id)

        return find_call

    async def _answer(self, request: web.Request) -> web.StreamResponse:
        claim = await http.authorize(self._store, http.keys_of(request))
        parsed, headers = await http.parse_call(request, self._finder(claim)), request.headers
        parent_id = headers.get("AGL-Parent", "")
        call = Call(
            claim,
            parsed.request,
            agent=unquote(headers.get("AGL-Agent", "")) or None,
            parent_id=parent_id[:32] if parent_id.isalnum() else None,
            idempotency_key=headers.get("Idempotency-Key"),
            is_retry=headers.get("X-Stainless-Retry-Count", "0") != "0",
            seed=parsed.seed,
            model=parsed.fields.get("model"),
            notes=parsed.notes,
            ignored=parsed.ignored,
        )
        rollout, answered = claim.rollout, False
        if name := lessons.chosen(rollout.resources, call.agent):
            version = rollout.resources[name]
            call.lessons = (await self._store.resource(rollout.run, name, version)).value

        async def answer(on_delta: OnDelta | None) -> Completion:
            nonlocal answered
            completion = await self._recorder.answer(call, on_delta)
            answered = True
            return completion

        try:
            return await respond(request, parsed, call.id, answer)
        except (ConnectionError, asyncio.CancelledError):
            if answered:
                await self._recorder.undelivered(call)
            raise asyncio.CancelledError from None

    @web.middleware
    async def _note_failure(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except (RequestError, StaleAttemptError):
            raise
        except AGLError as error:  # the store's, so no later call can be recorded either
            self._recorder.fail(error)
            raise
