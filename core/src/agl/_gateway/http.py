"""What the gateway, the server and the relay share: routes, keys, errors and listening."""

import contextlib
import dataclasses
import re
from collections.abc import AsyncIterator, Iterable

from aiohttp import web
from aiohttp.typedefs import Handler

from agl._contracts.errors import (
    AGLError,
    RequestError,
    StaleAttemptError,
    StoreUnavailableError,
    UsageError,
)
from agl._contracts.rollouts import Claim
from agl._contracts.store import RunnerStore
from agl._gateway import chat, completions, gemini, messages, responses
from agl._gateway.api import ChatAPI, FindCall, ParsedRequest
from agl._gateway.bodies import read_json

# Anthropic's and Google's clients add a version to the base URL, and Vercel's expects it there.
_MESSAGES = ("/v1/messages", "/v1/v1/messages", "/messages")
ANY_MODEL = "{model:.+}"
APIS: dict[str, ChatAPI] = {
    "/v1/chat/completions": chat,
    "/v1/responses": responses,
    "/v1/completions": completions,
    **dict.fromkeys(_MESSAGES, messages),
    **{
        f"{version}/models/{ANY_MODEL}:{method}": gemini
        for version in ("/v1beta", "/v1", "/v1/v1beta", "/v1/v1")
        for method in ("generateContent", "streamGenerateContent")
    },
}
"""By route, as aiohttp writes one."""
COUNTING_ROUTES = tuple(f"{path}/count_tokens" for path in _MESSAGES)
RETRY_HEADER = "AGL-Retry"
"""Marks a 503 that the relay should retry: the server, trainer or database is restarting."""
CALL_HEADER = "AGL-Call"

_FORWARDED = ("authorization", "content-type", "idempotency-key", "agl-", "x-s")
_KEY_HEADERS = ("x-api-key", "x-goog-api-key")


def api_of(path: str) -> ChatAPI | None:
    return APIS.get(re.sub("/models/.+:", f"/models/{ANY_MODEL}:", path))


async def parse_call(request: web.Request, find_call: FindCall) -> ParsedRequest:
    parsed = await (api_of(request.path) or chat).parse(await read_json(request), find_call)
    if model := request.match_info.get("model"):  # Google puts these two in the path
        stream = request.path.endswith(":streamGenerateContent")
        return dataclasses.replace(parsed, fields=parsed.fields | {"model": model}, stream=stream)
    return parsed


def passed_on(headers: Iterable[tuple[str, str]]) -> dict[str, str]:
    """The headers that matter to the gateway, or to the client that it answers."""
    return {
        name: value
        for name, value in headers
        if name.lower().startswith(_FORWARDED + _KEY_HEADERS)
        and value.isascii()
        and value.isprintable()
    }


def keys_of(request: web.Request) -> list[str]:
    bearer = request.headers.get("Authorization", "").partition(" ")[2]
    return [key for key in (bearer, *map(request.headers.get, _KEY_HEADERS)) if key]


def model_list(names: Iterable[str]) -> web.Response:
    entries = [{"id": name, "object": "model", "created": 0, "owned_by": "agl"} for name in names]
    return web.json_response({"object": "list", "data": entries})


def no_attempt() -> RequestError:
    message = "this API key opens no running attempt: use llm.api_key, during its own rollout"
    return RequestError(message, "invalid_api_key", 401)


async def authorize(store: RunnerStore, keys: Iterable[str]) -> Claim:
    for key in keys:
        plausible = key.isascii() and key.isprintable() and len(key) < 200
        if plausible and (claim := await store.authorize(key)):
            return claim
    raise no_attempt()


@web.middleware
async def errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    headers = {"X-Should-Retry": "false"}  # the engine has retried already
    try:
        return await handler(request)
    except RequestError as error:
        refusal = error
    except StaleAttemptError:
        refusal = no_attempt()
    except StoreUnavailableError as error:
        refusal, headers = RequestError(str(error), "unavailable", 503), {RETRY_HEADER: "1"}
    except AGLError as error:
        refusal = RequestError(str(error), "store_error", 500)
    except web.HTTPClientError as error:
        served = (
            "model calls go to /v1/chat/completions, /v1/responses, /v1/completions, "
            "/v1/messages and /v1beta/models/MODEL:generateContent"
        )
        refusal = RequestError(f"no {request.method} {request.path}: {served}", status=error.status)
        headers |= {name: value for name, value in error.headers.items() if name == "Allow"}
    body = (api_of(request.path.removesuffix("/count_tokens")) or chat).error(refusal)
    return web.json_response(body, status=refusal.status, headers=headers)


@contextlib.asynccontextmanager
async def serving(
    app: web.Application, host: str = "127.0.0.1", port: int = 0
) -> AsyncIterator[str]:
    """Yields the URL. Port 0 is any that is free."""
    server = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)
    await server.setup()
    try:
        try:
            await web.TCPSite(server, host, port, backlog=2048).start()
        except OSError as error:
            problem = f"cannot listen on {host} port {port} ({error.strerror})"
            raise UsageError(f"{problem}: choose another --host or --port") from None
        yield f"http://{f'[{host}]' if ':' in host else host}:{server.addresses[0][1]}"
    finally:
        await server.cleanup()
