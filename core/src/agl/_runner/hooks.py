"""Process-wide hooks that let unchanged code find its attempt: threads, clients and adapters."""

import contextlib
import contextvars
import functools
import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any

from agl import _otel, _plugins, _tracing
from agl._errors import UsageError, describe
from agl._patching import patched
from agl._runner import clients

logger = logging.getLogger("agl")

_lock = threading.Lock()
_users: Counter[str] = Counter()
_undo: dict[str, contextlib.ExitStack] = {}


@contextlib.contextmanager
def installed(adapters: Sequence[str] | None) -> Iterator[None]:
    """Install these adapters. None means all that are there, and then a broken one is skipped."""
    _otel.capture_global_spans()
    with contextlib.ExitStack() as stack:
        stack.enter_context(_shared("threads", _threads))
        stack.enter_context(_shared("clients", clients.routed))
        for name in _plugins.registry().targets["adapter"] if adapters is None else adapters:
            try:
                stack.enter_context(_shared(f"adapter {name}", functools.partial(_adapter, name)))
            except UsageError as error:
                if adapters is not None:
                    raise
                logger.warning("An adapter is off, and names no calls: %s", error)
        yield


@contextlib.contextmanager
def _shared(key: str, hook: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
    """Runners that share a process share one installation."""
    with _lock:
        if not _users[key]:
            _undo[key] = contextlib.ExitStack()
            _undo[key].enter_context(hook())
        _users[key] += 1
    try:
        yield
    finally:
        with _lock:
            _users[key] -= 1
            if not _users[key]:
                _undo.pop(key).close()


@contextlib.contextmanager
def _adapter(name: str) -> Iterator[None]:
    adapter_class = _plugins.load_plugin("adapter", name)
    try:
        adapter = adapter_class()
        adapter.install()
    except Exception as error:
        raise UsageError(f"the adapter {name!r} fails to install ({describe(error)})") from error
    _tracing.adapters.append(adapter)
    try:
        yield
    finally:
        _tracing.adapters.remove(adapter)
        adapter.uninstall()


@contextlib.contextmanager
def _threads() -> Iterator[None]:
    with (
        patched(threading.Thread, "start", _start_in_context),
        patched(ThreadPoolExecutor, "submit", _submit_in_context),
    ):
        yield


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
