"""Ties the threads, pools and processes that an agent uses to the attempt that gave them work."""

import contextlib
import contextvars
import functools
import multiprocessing
import multiprocessing.pool
import multiprocessing.queues
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing.process import BaseProcess
from typing import Any

from agl._runner import clients
from agl._tracing import spans
from agl._tracing.patching import patched

Work = Callable[..., Any]


@contextlib.contextmanager
def propagate_context() -> Iterator[None]:
    pool_methods = ("apply_async", "_map_async", "imap", "imap_unordered")
    with contextlib.ExitStack() as stack:
        for owner, method, around in (
            (threading.Thread, "start", _start_thread),
            (BaseProcess, "start", _start_process),
            (ThreadPoolExecutor, "submit", _submit),
            (ProcessPoolExecutor, "submit", _submit),
            *((multiprocessing.pool.Pool, method, _apply) for method in pool_methods),
            (multiprocessing.queues.Queue, "get", _take_job),
            (multiprocessing.queues.SimpleQueue, "get", _take_job),
        ):
            stack.enter_context(patched(owner, method, around))
        yield


def _start_thread(start: Work, thread: threading.Thread) -> None:
    if spans.current_span():
        context = contextvars.copy_context()
        context.run(clients.worker.set, clients.worker.get() or "started")
        thread.run = functools.partial(context.run, thread.run)
    start(thread)


def _start_process(start: Work, process: Any) -> None:
    if not (span := spans.current_span()):
        return start(process)
    context = contextvars.copy_context()
    context.run(clients.worker.set, clients.worker.get() or "started")
    if (process._start_method or multiprocessing.get_start_method()) != "fork":
        process.run = context.run(_RemoteJob, functools.partial(type(process).run, process), span)
    context.run(start, process)


def _submit(submit: Work, pool: Any, work: Work, /, *args: Any, **kwargs: Any) -> Any:
    # A pool's workers outlive the attempt that started them, so they start with an empty context.
    return contextvars.Context().run(submit, pool, _bound_to_attempt(work, pool), *args, **kwargs)


def _apply(apply: Work, pool: Any, func: Work, *args: Any, **kwargs: Any) -> Any:
    return apply(pool, _bound_to_attempt(func, pool), *args, **kwargs)


def _take_job(get: Work, *args: Any, **kwargs: Any) -> Any:
    if (span := spans.current_span()) and span._trace.pid != os.getpid():
        clients.worker.set(clients.worker.get() and "reads queue")
    return get(*args, **kwargs)


def _bound_to_attempt(work: Work, pool: Any) -> Work:
    if isinstance(pool, ThreadPoolExecutor | multiprocessing.pool.ThreadPool):
        context = contextvars.copy_context()
        return lambda *args, **kwargs: context.copy().run(work, *args, **kwargs)
    span = spans.current_span()
    return _RemoteJob(work, span) if span else work


class _RemoteJob:
    """Work for another process, with all that its model calls need to find their attempt."""

    def __init__(self, work: Work, span: spans.TracedSpan) -> None:
        self._work, self._worker = work, clients.worker.get()
        self._attempt = span._trace.attempt_id, span._trace.llm
        self._place = span._trace.pid, span._id, span._agent

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return contextvars.Context().run(self._run, args, kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        _hook_this_process()
        trace = spans.Trace(*self._attempt)
        span = spans.TracedSpan(trace, "process", "span", None, None)
        trace.pid, span._id, span._agent = self._place
        clients.worker.set(self._worker)
        with spans.inside(span):
            return self._work(*args, **kwargs)


@functools.cache
def _hook_this_process() -> contextlib.ExitStack:
    stack = contextlib.ExitStack()
    stack.enter_context(clients.route_clients())
    stack.enter_context(propagate_context())
    return stack
