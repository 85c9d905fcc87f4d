"""The gateway's HTTP server, on a free loopback port. An attempt's key is its only credential."""

import asyncio
import functools
from urllib.parse import unquote

from aiohttp import web
from aiohttp.typedefs import Handler

from agl._errors import AGLError, RequestError, StaleAttemptError
from agl._gateway import chat, messages, responses
from agl._gateway.dialect import Dialect
from agl._gateway.recorder import Call, Recorder
from agl._interfaces import Store
from agl._types import Claim, Span

_MAX_BODY_BYTES = 32 * 2**20
_NO_ATTEMPT = "this API key opens no running attempt: use llm.api_key, during its own rollout"
_DIALECTS: dict[str, Dialect] = {
    "/v1/chat/completions": chat,
    "/v1/responses": responses,
    "/v1/messages": messages,
    "/v1/v1/messages": messages,  # Anthropic's clients add /v1 to the base URL
}


class Gateway:
    def __init__(self, store: Store, recorder: Recorder) -> None:
        self._store = store
        self._recorder = recorder
        app = web.Application(client_max_size=_MAX_BODY_BYTES, middlewares=[self._errors])
        for path in _DIALECTS:
            app.router.add_post(path, self._answer)
        app.router.add_get("/v1/models", self._models)
        self._server = web.AppRunner(
            app, access_log=None, handler_cancellation=True, shutdown_timeout=1
        )

    async def start(self) -> str:
        """Returns the base URL for clients."""
        await self._server.setup()
        await web.TCPSite(self._server, "127.0.0.1", 0, backlog=2048).start()
        return f"http://127.0.0.1:{self._server.addresses[0][1]}/v1"

    async def close(self) -> None:
        await self._server.cleanup()

    async def _authorize(self, http: web.Request) -> Claim:
        key = http.headers.get("Authorization", "").partition(" ")[2]
        for candidate in filter(None, (key, http.headers.get("X-Api-Key"))):
            if claim := await self._store.authorize(candidate):
                return claim
        raise RequestError(_NO_ATTEMPT, "invalid_api_key", 401)

    async def _models(self, http: web.Request) -> web.Response:
        rollout = (await self._authorize(http)).rollout
        model = await self._store.resource(rollout.run, "llm", rollout.resources["llm"])
        entry = {"id": model.value, "object": "model", "created": 0, "owned_by": "agl"}
        return web.json_response({"object": "list", "data": [entry]})

    async def _recall(self, claim: Claim, call_id: str) -> Span | None:
        calls = await self._store.spans(claim.attempt.id, "model")
        return next((call for call in calls if call.id == call_id), None)

    async def _answer(self, http: web.Request) -> web.StreamResponse:
        claim, dialect = await self._authorize(http), _DIALECTS[http.path]
        asked = await dialect.parse(await http.read(), functools.partial(self._recall, claim))
        call = Call(
            claim,
            asked.request,
            agent=unquote(http.headers.get("AGL-Agent", "")) or None,
            parent_id=http.headers.get("AGL-Parent"),
            idempotency_key=http.headers.get("Idempotency-Key"),
            is_retry=http.headers.get("X-Stainless-Retry-Count", "0") != "0",
            seed=asked.seed,
            model=asked.fields.get("model"),
            notes=asked.notes,
        )
        reply = dialect.reply(asked, await self._recorder.answer(call), call.id)
        if asked.fields.get("stream"):
            events = "".join(dialect.events(asked, reply))
            response = web.Response(text=events, content_type="text/event-stream")
        else:
            response = web.json_response(reply)
        try:
            await response.prepare(http)
            await response.write_eof()
        except (ConnectionError, asyncio.CancelledError):
            await self._recorder.undelivered(call)
            raise asyncio.CancelledError from None
        return response

    @web.middleware
    async def _errors(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except RequestError as error:
            refusal = error
        except StaleAttemptError:
            refusal = RequestError(_NO_ATTEMPT, "invalid_api_key", 401)
        except AGLError as error:
            self._recorder.failure = error
            refusal = RequestError(str(error), "store_error", 503)
        except web.HTTPRequestEntityTooLarge:
            refusal = RequestError(f"the body is over {_MAX_BODY_BYTES} bytes", status=413)
        except web.HTTPClientError as error:
            served = "the gateway serves /v1/chat/completions, /responses, /messages and /models"
            refusal = RequestError(
                f"no {request.method} {request.path}: {served}", status=error.status
            )
        return web.json_response(
            _DIALECTS.get(request.path, chat).error(refusal),
            status=refusal.status,
            headers={"X-Should-Retry": "false"},  # the engine has retried already
        )
