"""The gateway's HTTP server, on a free loopback port. An attempt's key is its only credential."""

import asyncio
import json
from urllib.parse import unquote

from aiohttp import web
from aiohttp.typedefs import Handler

from agl._errors import AGLError, RequestError, StaleAttemptError
from agl._gateway import chat
from agl._gateway.recorder import Call, Recorder
from agl._interfaces import Store
from agl._types import Claim

_MAX_BODY_BYTES = 32 * 2**20
_NO_ATTEMPT = "this API key opens no running attempt: use llm.api_key, during its own rollout"


class Gateway:
    def __init__(self, store: Store, recorder: Recorder) -> None:
        self._store = store
        self._recorder = recorder
        app = web.Application(client_max_size=_MAX_BODY_BYTES, middlewares=[self._errors])
        app.router.add_post("/v1/chat/completions", self._chat)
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
        if claim := await self._store.authorize(key):
            return claim
        raise RequestError(_NO_ATTEMPT, "invalid_api_key", 401)

    async def _models(self, http: web.Request) -> web.Response:
        rollout = (await self._authorize(http)).rollout
        model = await self._store.resource(rollout.run, "llm", rollout.resources["llm"])
        entry = {"id": model.value, "object": "model", "created": 0, "owned_by": "agl"}
        return web.json_response({"object": "list", "data": [entry]})

    async def _chat(self, http: web.Request) -> web.StreamResponse:
        claim = await self._authorize(http)
        body, request = chat.parse_request(await http.read())
        call = Call(
            claim,
            request,
            agent=unquote(http.headers.get("AGL-Agent", "")) or None,
            parent_id=http.headers.get("AGL-Parent"),
            idempotency_key=http.headers.get("Idempotency-Key"),
            is_retry=http.headers.get("X-Stainless-Retry-Count", "0") != "0",
            seed=body.seed,
        )
        reply = chat.reply(await self._recorder.answer(call), call.id, body.model or "agl")
        if body.stream:
            events = "".join(chat.stream(reply, body))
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
            served = "the gateway serves POST /v1/chat/completions and GET /v1/models"
            refusal = RequestError(
                f"no {request.method} {request.path}: {served}", status=error.status
            )
        kind = "invalid_request_error" if refusal.status < 500 else "server_error"
        error = {"message": str(refusal), "type": kind, "code": refusal.code, "param": None}
        return web.Response(
            text=json.dumps({"error": error}),
            status=refusal.status,
            content_type="application/json",
            headers={"X-Should-Retry": "false"},  # the engine has retried already
        )
