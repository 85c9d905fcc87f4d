"""Wraps a library's methods, for frameworks whose hooks do not say enough."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Literal
from weakref import finalize

from agl._contracts.errors import UsageError
from agl._tracing.spans import Trace, TracedSpan, current_span, inside, start_span


@contextlib.contextmanager
def patched(owner: object, method: str, around: Callable[..., Any]) -> Iterator[None]:
    """Inside the block, `owner.method(*args)` is `around(original, *args)`."""
    original, is_own = getattr(owner, method), method in vars(owner)

    def calling(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    async def awaiting(*args: Any, **kwargs: Any) -> Any:
        return await around(original, *args, **kwargs)

    wrapper = awaiting if inspect.iscoroutinefunction(original) else calling
    setattr(owner, method, functools.wraps(original)(wrapper))
    try:
        yield
    finally:
        if is_own:
            setattr(owner, method, original)
        else:
            delattr(owner, method)


def traced(
    owner: type, method: str, kind: Literal["agent", "tool"], name: Callable[[Any], str | None]
) -> AbstractContextManager[None]:
    """Inside the block, each call of the method, sync or async, is a span.

    `name` gets the instance. There is no span if it returns None, or if the current span is the
    same one already, as when one traced method calls another.
    """

    def around(original: Callable[..., Any], instance: Any, /, *args: Any, **kwargs: Any) -> Any:
        outer = current_span()
        label = outer and name(instance)
        if not (outer and label) or (outer._kind, outer._name) == (kind, label):
            return original(instance, *args, **kwargs)
        span = start_span(label, kind, agent=label if kind == "agent" else None)
        assert span

        def finish(result: Any) -> Any:
            span.end({"input": args or kwargs, "output": result} if kind == "tool" else {})
            return result

        async def finish_later(span: TracedSpan, result: Awaitable[Any]) -> Any:
            with inside(span):
                return finish(await result)

        with inside(span, ends=False):
            result = original(instance, *args, **kwargs)
        return finish_later(span, result) if inspect.iscoroutine(result) else finish(result)

    return patched(owner, method, around)


_holders: dict[int, Trace] = {}
_lock = threading.Lock()


def exclusive(stateful: object) -> None:
    """Fail this rollout if another is using the object: its state would mix their tasks."""
    if not (span := current_span()):
        return
    with _lock:
        holder = _holders.get(id(stateful))
        if holder is None:
            finalize(stateful, _holders.pop, id(stateful), None)
        elif holder is not span._trace and not holder.closed:
            raise UsageError(
                f"two rollouts are using one {type(stateful).__name__}, which keeps the state of "
                "its task: build it inside the agent's function, or set concurrency=1"
            )
        _holders[id(stateful)] = span._trace
