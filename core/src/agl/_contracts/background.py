"""Tasks that last as long as a block of code."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

Spawn = Callable[[Coroutine[Any, Any, Any]], asyncio.Task[Any]]


@contextlib.asynccontextmanager
async def background_tasks() -> AsyncIterator[Spawn]:
    """A TaskGroup that cancels its tasks at the end, and raises its first error unwrapped."""
    running: set[asyncio.Task[Any]] = set()

    def spawn(work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        running.add(task := group.create_task(work))
        task.add_done_callback(running.discard)
        return task

    try:
        async with asyncio.TaskGroup() as group:
            yield spawn
            for task in running:
                task.cancel()
    except BaseExceptionGroup as errors:
        raise errors.exceptions[0] from errors.exceptions[0].__cause__
