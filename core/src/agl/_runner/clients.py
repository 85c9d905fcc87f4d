"""Sends the model calls of OpenAI's and Anthropic's clients to the attempt that makes them."""

import contextlib
import functools
import os
import secrets
import ssl
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import wrapt

from agl import _tracing
from agl._patching import patched
from agl._runner.calling import SHARED_LOOP_THREAD


@dataclass(frozen=True)
class _SDK:
    module: str
    client: str
    home: str
    variable: str
    routes: tuple[str, ...]
    """Others, such as embeddings, stay with the provider that the client was built for."""


_SDKS = (
    _SDK(
        "openai",
        "OpenAI",
        "https://api.openai.com/v1",
        "OPENAI_BASE_URL",
        ("/chat/completions", "/responses"),
    ),
    _SDK(
        "anthropic",
        "Anthropic",
        "https://api.anthropic.com",
        "ANTHROPIC_BASE_URL",
        ("/v1/messages", "/v1/messages?beta=true"),
    ),
)


@contextlib.contextmanager
def routed() -> Iterator[None]:
    """Each SDK is patched once it is imported: one that the agent never uses would cost seconds."""
    ended = False

    def route(sdk: _SDK, module: Any) -> None:
        if ended:
            return
        around = functools.partial(_request, sdk, module)
        for name in (sdk.client, f"Async{sdk.client}"):
            stack.enter_context(patched(getattr(module, name), "request", around))

    with contextlib.ExitStack() as stack:
        for sdk in _SDKS:
            wrapt.register_post_import_hook(functools.partial(route, sdk), sdk.module)
        try:
            yield
        finally:
            ended = True  # a hook cannot be taken back


def _request(
    sdk: _SDK,
    module: Any,
    request: Callable[..., Any],
    client: Any,
    cast_to: Any,
    options: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    span = _tracing.current_span()
    if span and options.url in sdk.routes and _is_ours(sdk, client, span._trace.llm.base_url):
        llm = span._trace.llm
        headers = {
            **(options.headers or {}),
            "Authorization": f"Bearer {llm.api_key}",
            "X-Api-Key": llm.api_key,
            "Idempotency-Key": secrets.token_hex(8),  # the client's retries keep it
            "AGL-Parent": span._id,
            "AGL-Agent": quote(span._agent or "", errors="replace"),
        }
        is_async = isinstance(client, getattr(module, f"Async{sdk.client}"))
        if is_async:  # a pooled connection would outlive its loop, and break a later call
            headers["Connection"] = "close"
        if is_async and threading.current_thread().name != SHARED_LOOP_THREAD:
            # Each `asyncio.run` has its own loop, and a shared client's pool serves only one.
            fresh = module.DefaultAsyncHttpxClient(verify=_tls(), trust_env=False)
            client = client.with_options(http_client=fresh)
        url = llm.base_url + options.url.removeprefix("/v1")
        options = options.model_copy(update={"url": url, "headers": headers})
    return request(client, cast_to, options, *args, **kwargs)


@functools.cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()


def _is_ours(sdk: _SDK, client: Any, gateway: str) -> bool:
    """Whether the client points at the gateway, or has no base URL of its own."""
    base_url = str(client.base_url).rstrip("/")
    if base_url in (gateway, gateway.removesuffix("/v1")):
        return True
    if base_url == os.environ.get(sdk.variable, "").rstrip("/"):
        return True
    if hasattr(client, "_unchosen_base_url"):
        return client._unchosen_base_url == client.base_url
    # Older clients do not record whether the provider's own address was asked for by name.
    return getattr(client, "_base_url_was_default", base_url == sdk.home)
