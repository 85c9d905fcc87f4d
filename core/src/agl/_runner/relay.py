"""A loopback stand-in for the gateway, so that agents never see a server restart.

A `--command` program has one base URL for everything, so its other calls go on to its provider.
In a workspace the model's own commands can call the relay, so it passes on model calls alone.
"""

import contextlib
import os
import re
import secrets
import time
from collections.abc import AsyncIterator
from weakref import WeakKeyDictionary

import aiohttp
from aiohttp import web

from agl._contracts.errors import RequestError, describe
from agl._contracts.retries import TransientError, retrying
from agl._contracts.trajectories import Span
from agl._gateway import http, otlp, stopwatch
from agl._gateway.bodies import read_body
from agl._gateway.http import CALL_HEADER, RETRY_HEADER, passed_on
from agl._tracing.spans import Trace

_KINDS = ("embeddings", "moderations", "rerank", "audio", "images", "files", "vector_stores")
_PROVIDED = tuple(f"/v1/{kind}" for kind in _KINDS)
# What coding harnesses call the tools that run commands or change files. Inside a JSON string
# the quotes would be escaped, so no message's text matches.
_SHELL_TOOL = re.compile(
    rb'"name"\s*:\s*"((?i:bash|shell|powershell|terminal)|exec_command|shell_command|execute_bash'
    rb'|execute_command|run_shell_command|run_terminal_cmd|apply_patch|Edit|Write)"'
    rb'|"type"\s*:\s*"custom"\s*,\s*"name"\s*:\s*"(exec)"'
)


class Relay:
    def __init__(
        self,
        gateway: str,
        *,
        in_users_folder: bool = False,
        in_workspace: bool = False,
        takes_rewards: bool = False,
    ) -> None:
        self._in_users_folder, self._in_workspace = in_users_folder, in_workspace
        self._workspace_routes = {"/v1/models", stopwatch.ROUTE, *http.COUNTING_ROUTES}
        self._workspace_routes |= {otlp.ROUTE} if takes_rewards else set()
        self.traces: dict[str, Trace] = {}
        """The trace of each running attempt, by its API key."""
        self._waited: WeakKeyDictionary[Trace, stopwatch.Stopwatch] = WeakKeyDictionary()
        self._server = gateway.removesuffix("/v1")

    @contextlib.asynccontextmanager
    async def serving(self) -> AsyncIterator[str]:
        app = web.Application(middlewares=[http.errors])
        app.router.add_route("*", "/{path:.*}", self._forward)
        timeout = aiohttp.ClientTimeout(sock_connect=10)  # the engine bounds the rest
        connector = aiohttp.TCPConnector(limit=0)
        async with (
            aiohttp.ClientSession(connector=connector, timeout=timeout) as self._session,
            http.serving(app) as url,
        ):
            yield f"{url}/v1"

    async def _forward(self, request: web.Request) -> web.StreamResponse:
        trace = next(filter(None, map(self.traces.get, http.keys_of(request))), None)
        if trace is None:
            raise http.no_attempt()
        if not self._passes(request.path):
            raise web.HTTPNotFound
        if self._in_users_folder and request.path.startswith(_PROVIDED):
            return await _ask_provider(request)
        # The relay times the wait itself, so that a server's restart is not charged to the agent.
        waited = self._waited.setdefault(trace, stopwatch.Stopwatch())
        if request.path == stopwatch.ROUTE:
            return web.json_response({"seconds": waited.seconds})
        started, call = time.time(), None
        try:
            with waited.running():
                response = await self._until_answered(request, trace)
            # A hang-up cancels this handler, so getting here means that the reply is delivered.
            call = response.headers.get(CALL_HEADER)
            return response
        finally:
            # Records that the agent got this reply, timed by the same clock as its rewards.
            if http.api_of(request.path):
                id, fields = secrets.token_hex(8), {"call": call}
                span = Span(
                    id, trace.attempt_id, "relay", "relay", started, time.time(), attributes=fields
                )
                trace.add(span, wait=False)

    def _passes(self, path: str) -> bool:
        if re.search(r"\.\.|[?#%]", path):  # it would be another path, once forwarded
            return False
        if http.api_of(path) or path in self._workspace_routes:
            return True
        return path.startswith("/v1/") and not self._in_workspace

    async def _until_answered(self, request: web.Request, trace: Trace) -> web.Response:
        body, headers = await read_body(request), passed_on(request.headers.items())
        if self._in_users_folder and http.api_of(request.path):
            _refuse_shell_tools(body, trace)
        if "Idempotency-Key" not in request.headers:
            headers["Idempotency-Key"] = secrets.token_hex(8)

        async def once() -> web.Response:
            if trace.closed:
                raise http.no_attempt()
            url = self._server + request.path
            async with self._session.request(
                request.method, url, data=body, headers=headers
            ) as got:
                # The gateway's own failures say not to retry. A proxy's do not.
                by_proxy = got.status in (502, 503, 504) and "X-Should-Retry" not in got.headers
                if by_proxy or RETRY_HEADER in got.headers:
                    raise TransientError(f"HTTP {got.status}")
                kept = passed_on(got.headers.items())
                return web.Response(body=await got.read(), status=got.status, headers=kept)

        transient = (TransientError, aiohttp.ClientError, TimeoutError)
        return await retrying(transient, pauses=(0.1, 0.5))(once)


def _refuse_shell_tools(body: bytes, trace: Trace) -> None:
    """Stops the run before any command is sampled."""
    if found := _SHELL_TOOL.search(body):
        message = (
            f"the command offers the model the tool {(found[1] or found[2]).decode()!r}, which "
            "would run in your own folder. Give each rollout a sandbox: let the reward take "
            "(task, output, workspace), or set workspace=sandbox"
        )
        id, now = secrets.token_hex(8), time.time()
        trace.add(Span(id, trace.attempt_id, "fatal", "fatal", now, now, error=message), wait=False)
        raise RequestError(message)


async def _ask_provider(request: web.Request) -> web.Response:
    base_url = os.environ.get("OPENAI_BASE_URL") or os.environ.get("OPENAI_API_BASE")
    key = os.environ.get("OPENAI_API_KEY", "set-by-agl")
    if not base_url and key == "set-by-agl":
        fix = "set OPENAI_API_KEY or OPENAI_BASE_URL for it, or give that client its own base URL"
        raise RequestError(f"{request.path} is for your provider: {fix}", status=404)
    url = (base_url or "https://api.openai.com/v1").rstrip("/") + request.path_qs.removeprefix(
        "/v1"
    )
    headers = {
        k: v for k, v in request.headers.items() if k.lower().startswith(("openai-", "content-t"))
    }
    headers["Authorization"] = f"Bearer {key}"
    try:
        async with (
            aiohttp.ClientSession(trust_env=True) as session,
            session.request(
                request.method, url, data=await read_body(request), headers=headers
            ) as got,
        ):
            kept = {
                k: v
                for k, v in got.headers.items()
                if k.lower().startswith(("retry-", "content-t"))
            }
            return web.Response(body=await got.read(), status=got.status, headers=kept)
    except (aiohttp.ClientError, TimeoutError) as error:
        raise RequestError(
            f"your provider does not answer ({describe(error)})", status=502
        ) from None
