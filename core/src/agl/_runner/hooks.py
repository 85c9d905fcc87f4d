"""Process-wide hooks that let unchanged code find its attempt: workers, clients and adapters."""

import contextlib
import functools
import logging
import signal
import subprocess
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from agl._contracts import registry
from agl._contracts.errors import UsageError, describe
from agl._runner import clients, workers
from agl._runner.agent import ALARM_ADVICE
from agl._tracing import capture, spans
from agl._tracing.patching import patched

logger = logging.getLogger("agl")

_lock = threading.Lock()
_users: Counter[str] = Counter()
_undo: dict[str, contextlib.ExitStack] = {}


@contextlib.contextmanager
def installed(adapters: Sequence[str] | None) -> Iterator[None]:
    """Install these adapters. None means all that are there, and then a broken one is skipped."""
    capture.capture_global_spans()
    with contextlib.ExitStack() as stack:
        stack.enter_context(_shared("workers", workers.propagate_context))
        stack.enter_context(_shared("clients", clients.route_clients))
        for name in registry.registry().targets["adapter"] if adapters is None else adapters:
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
    adapter_class = registry.load_plugin("adapter", name)
    try:
        adapter = adapter_class()
        adapter.install()
    except Exception as error:
        raise UsageError(f"the adapter {name!r} fails to install ({describe(error)})") from error
    spans.adapters.append(adapter)
    try:
        yield
    finally:
        spans.adapters.remove(adapter)
        adapter.uninstall()


def track_subprocesses_and_alarms() -> AbstractContextManager[None]:
    """Notes the programs that each attempt starts, and whether it needs the main thread."""
    return _shared("system", _patch_system)


@contextlib.contextmanager
def _patch_system() -> Iterator[None]:
    with patched(subprocess.Popen, "__init__", _note_child), patched(signal, "signal", _note_alarm):
        yield


def _note_child(start: Callable[..., None], child: Any, /, *args: Any, **kwargs: Any) -> None:
    start(child, *args, **kwargs)
    if span := spans.current_span():
        children = span._trace.children
        for ended in [each for each in children if each.returncode is not None]:
            with contextlib.suppress(ValueError):  # another thread was quicker
                children.remove(ended)
        children.append(child)


def _note_alarm(set_handler: Callable[..., Any], signalnum: int, handler: Any) -> Any:
    try:
        return set_handler(signalnum, handler)
    except ValueError as error:
        if signalnum != getattr(signal, "SIGALRM", None) or not (span := spans.current_span()):
            raise
        span._trace.needs_main_thread = True  # a checker may catch this, and score a silent 0
        raise ValueError(f"{error}: {ALARM_ADVICE}") from None
