"""Process-wide hooks that let unchanged code find its attempt: threads, clients and adapters."""

import contextlib
import contextvars
import functools
import importlib.util
import logging
import os
import secrets
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import quote

from agl import _otel, _plugins, _tracing
from agl._errors import describe

logger = logging.getLogger("agl")

# Other routes, such as embeddings, stay with the provider that the client was built for.
_MODEL_ROUTES = ("/chat/completions", "/responses")

_lock = threading.Lock()
_users = 0
_undo = contextlib.ExitStack()


@contextlib.contextmanager
def installed() -> Iterator[None]:
    """Runners that share a process share one installation."""
    global _users
    with _lock:
        if not _users:
            _install()
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _undo.close()


def _install() -> None:
    _otel.capture_global_spans()
    _wrap(threading.Thread, "start", _start_in_context)
    _wrap(ThreadPoolExecutor, "submit", _submit_in_context)
    if importlib.util.find_spec("openai"):
        openai = importlib.import_module("openai")
        _wrap(openai.OpenAI, "request", _request_from_attempt)
        _wrap(openai.AsyncOpenAI, "request", _request_from_attempt)
    for name in _plugins.registry().targets["adapter"]:
        try:
            adapter = _plugins.load_plugin("adapter", name)()
            adapter.install()
        except Exception as error:
            logger.warning("The %s adapter is off, and names no calls: %s", name, describe(error))
            continue
        _tracing.adapters.append(adapter)
        _undo.callback(adapter.uninstall)
        _undo.callback(_tracing.adapters.remove, adapter)


def _wrap(owner: type, name: str, around: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, wrapper)
    _undo.callback(setattr, owner, name, original)


def _start_in_context(start: Callable[..., None], thread: threading.Thread) -> None:
    if _tracing.current_span():
        thread.run = functools.partial(contextvars.copy_context().run, thread.run)
    start(thread)


def _submit_in_context(
    submit: Callable[..., Any], pool: Any, work: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    # A pool's threads outlive the attempt that started them, so they start with an empty context.
    context = contextvars.copy_context()
    return contextvars.Context().run(submit, pool, context.run, work, *args, **kwargs)


def _request_from_attempt(
    request: Callable[..., Any], client: Any, cast_to: Any, options: Any, *args: Any, **kwargs: Any
) -> Any:
    span = _tracing.current_span()
    if span and options.url in _MODEL_ROUTES:
        llm = span._trace.llm
        if _base_url(client) == llm.base_url or _has_no_base_url(client):
            headers = {
                **(options.headers or {}),
                "Authorization": f"Bearer {llm.api_key}",
                "Idempotency-Key": secrets.token_hex(8),  # the client's retries keep it
                "AGL-Parent": span._id,
                "AGL-Agent": quote(span._agent or "", errors="replace"),
            }
            options = options.model_copy(
                update={"url": llm.base_url + options.url, "headers": headers}
            )
    return request(client, cast_to, options, *args, **kwargs)


def _base_url(client: Any) -> str:
    return str(client.base_url).rstrip("/")


def _has_no_base_url(client: Any) -> bool:
    if _base_url(client) == os.environ.get("OPENAI_BASE_URL", "").rstrip("/"):
        return True
    # Older clients do not record whether OpenAI's own address was asked for by name.
    is_openai = _base_url(client) == "https://api.openai.com/v1"
    return getattr(client, "_base_url_was_default", is_openai)
