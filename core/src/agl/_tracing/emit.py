"""What an agent adds to its trace. Outside a rollout, all of it does nothing."""

import functools
import inspect
import os
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, TypeVar, cast

from agl._contracts.errors import UsageError
from agl._contracts.outcomes import as_number
from agl._tracing.spans import inside, start_span

F = TypeVar("F", bound=Callable[..., Any])

# Not on the instance: concurrent rollouts may share one `agl.agent("x")` object.
_entered: ContextVar[tuple[AbstractContextManager[None], ...]] = ContextVar("agl_with", default=())


class _Scope:
    def __init__(self, name: str, kind: str, agent: str | None) -> None:
        if not isinstance(name, str):
            raise TypeError(f'agl.{kind} takes a name, as in @agl.{kind}("search")')
        self._open = lambda: inside(start_span(name, kind, agent=agent))

    def __enter__(self) -> None:
        manager = self._open()
        manager.__enter__()
        _entered.set((*_entered.get(), manager))

    def __exit__(self, *exception: Any) -> None:
        *outer, manager = _entered.get()
        _entered.set(tuple(outer))
        manager.__exit__(*exception)

    def __call__(self, function: F) -> F:
        async def awaiting(*args: Any, **kwargs: Any) -> Any:
            with self._open():
                return await function(*args, **kwargs)

        def calling(*args: Any, **kwargs: Any) -> Any:
            with self._open():
                return function(*args, **kwargs)

        wrapper = awaiting if inspect.iscoroutinefunction(function) else calling
        return cast(F, functools.wraps(function)(wrapper))


def span(name: str) -> _Scope:
    """Trace a block or a function: a context manager and a decorator."""
    return _Scope(name, "span", None)


def agent(name: str) -> _Scope:
    """Name the model calls made inside: a context manager and a decorator."""
    return _Scope(name, "agent", name)


def emit_reward(
    value: float, name: str = "reward", agent: str | None = None, feedback: str | None = None
) -> None:
    """Reward the latest model call, or with `agent` that agent. It adds to the return once."""
    if opened := start_span(name, "reward"):
        if opened._trace.pid != os.getpid():
            raise UsageError(
                "a reward that is emitted in another process would be lost: return it to the "
                "agent's own, and emit it there"
            )
        opened._trace.rewards.append((value, agent))
        opened.end({"value": as_number(value), "agent": agent, "feedback": feedback})


def emit_message(message: str) -> None:
    if opened := start_span("message", "message"):
        opened.end({"message": message})


def emit_object(value: Any) -> None:
    if opened := start_span("object", "object"):
        opened.end({"object": value})


def emit_exception(error: BaseException) -> None:
    """Record an error that the agent handled. It does not fail the attempt."""
    if opened := start_span("exception", "exception"):
        opened.end({"traceback": "".join(traceback.format_exception(error))}, error)
