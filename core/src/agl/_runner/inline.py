"""The `inline` executor: runs in the caller's process, so the agent can be any function object."""

import asyncio
import dataclasses
import logging
from pathlib import Path
from typing import ClassVar

from agl._contracts.errors import UsageError
from agl._contracts.executor import RunnerSpec
from agl._runner.loop import run_runner

logger = logging.getLogger("agl")


class InlineExecutor:
    unsupported: ClassVar = dict.fromkeys(
        ("replacement", "scaling"), "it has no process of its own"
    )

    def __init__(self, spec: RunnerSpec, bounds: tuple[int, int], log_file: Path | None) -> None:
        if spec.python:
            raise UsageError(
                "python= runs the agent in a process of its own: pass 'file.py:function'"
            )
        self._spec = dataclasses.replace(spec, concurrency=spec.concurrency * bounds[1])
        self._task: asyncio.Task[None] | None = None

    async def start(self) -> None:
        ready = asyncio.Event()
        self._task = asyncio.create_task(self._run(ready))
        self._task.add_done_callback(lambda _: ready.set())
        await ready.wait()
        if self._task.done():
            self._task.result()

    async def watch(self) -> None:
        assert self._task
        await asyncio.shield(self._task)

    async def stop(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.gather(self._task, return_exceptions=True)

    async def _run(self, ready: asyncio.Event) -> None:
        while True:
            await run_runner(self._spec, ready.set)
            logger.warning(
                "A timed-out rollout is still running, and a thread cannot be killed. "
                "Pass the agent as 'file.py:function' to run it in processes that can."
            )
