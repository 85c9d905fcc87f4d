"""Sends the model calls of OpenAI's and Anthropic's clients to the attempt that makes them."""

import contextlib
import functools
import os
import re
import secrets
import ssl
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any
from urllib.parse import quote

import wrapt

from agl._contracts.errors import UsageError
from agl._runner.agent import SHARED_LOOP_THREAD
from agl._runner.routing import SDK, check_outside_rollouts, is_named, is_policy_client
from agl._tracing import spans
from agl._tracing.patching import patched

worker: ContextVar[str | None] = ContextVar("agl_worker", default=None)
"""Set in a thread or process that a rollout started, and that may later serve other rollouts.
It is "started", or "reads queue" once that process has read from a multiprocessing queue."""


_SDKS = (
    SDK(
        "openai",
        "OpenAI",
        "https://api.openai.com/v1",
        "OPENAI_BASE_URL",
        ("/chat/completions", "/responses", "/completions"),
    ),
    SDK(
        "anthropic",
        "Anthropic",
        "https://api.anthropic.com",
        "ANTHROPIC_BASE_URL",
        ("/v1/messages", "/v1/messages?beta=true"),
    ),
)


@contextlib.contextmanager
def route_clients() -> Iterator[None]:
    """Each SDK is patched once it is imported: one that the agent never uses would cost seconds."""
    ended = False

    def route(sdk: SDK, module: Any) -> None:
        if ended:
            return
        around = functools.partial(_request, sdk, module)
        for name in (sdk.client, f"Async{sdk.client}"):
            stack.enter_context(patched(getattr(module, name), "request", around))

    def route_google(module: Any) -> None:
        if not ended:
            stack.enter_context(patched(module.BaseApiClient, "_build_request", _google_request))

    with contextlib.ExitStack() as stack:
        wrapt.register_post_import_hook(route_google, "google.genai._api_client")
        for sdk in _SDKS:
            wrapt.register_post_import_hook(functools.partial(route, sdk), sdk.module)
        try:
            yield
        finally:
            ended = True  # wrapt cannot unregister a hook


def _request(
    sdk: SDK,
    module: Any,
    request: Callable[..., Any],
    client: Any,
    cast_to: Any,
    options: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    span = spans.current_span()
    if options.url in sdk.routes and _is_routed(sdk, client, options, span) and span:
        llm = span._trace.llm
        headers = {
            **(options.headers or {}),
            "Authorization": f"Bearer {llm.api_key}",
            "X-Api-Key": llm.api_key,
            **_call_headers(span),
        }
        is_async = isinstance(client, getattr(module, f"Async{sdk.client}"))
        if is_async:  # a pooled connection would outlive its loop, and break a later call
            headers["Connection"] = "close"
        # Each `asyncio.run` has its own loop, and a shared client's pool serves only one. After a
        # fork, its connections are the parent's too.
        on_own_loop = is_async and threading.current_thread().name != SHARED_LOOP_THREAD
        if on_own_loop or span._trace.pid != os.getpid():
            build = module.DefaultAsyncHttpxClient if is_async else module.DefaultHttpxClient
            fresh = build(verify=_tls(), trust_env=False)
            client = client.with_options(http_client=fresh)
        url = llm.base_url + options.url.removeprefix("/v1")
        options = options.model_copy(update={"url": url, "headers": headers})
    return request(client, cast_to, options, *args, **kwargs)


def _call_headers(span: spans.TracedSpan) -> dict[str, str]:
    return {
        "Idempotency-Key": secrets.token_hex(8),  # the client's retries keep it
        "AGL-Parent": span._id,
        "AGL-Agent": quote(span._agent or "", errors="replace"),
    }


def _google_request(build: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Only for a model in `policy_models`: Gemini is a common judge, and has no base URL then."""
    request, span = build(*args, **kwargs), spans.current_span()
    call = re.search(r"/models/(.+):(generateContent|streamGenerateContent\?alt=sse)$", request.url)
    if call and span:
        llm = span._trace.llm
        if is_named(call[1]):
            request.url = f"{llm.base_url}/v1beta{call[0]}"
            request.headers["x-goog-api-key"] = llm.api_key
        if request.headers.get("x-goog-api-key") == llm.api_key:
            request.headers |= _call_headers(span)
    return request


@functools.cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()


def _is_routed(sdk: SDK, client: Any, options: Any, span: spans.TracedSpan | None) -> bool:
    model = options.json_data.get("model") if isinstance(options.json_data, dict) else None
    if not span:
        check_outside_rollouts(sdk, client, model)
        return False
    base_url = str(client.base_url).rstrip("/")
    if span._trace.llm.base_url in (base_url, f"{base_url}/v1"):
        # A worker that was handed another rollout's `llm` keeps that rollout's key.
        key = str(client.api_key)
        return not (worker.get() and key.startswith("agl-") and key != span._trace.llm.api_key)
    if not is_policy_client(sdk, client, model, span._trace):
        return False
    if worker.get() == "reads queue":
        raise UsageError(
            "this process takes its work from a queue, so its model call may be any rollout's: "
            "hand it `llm` with each job, or use a ProcessPoolExecutor"
        )
    return True
