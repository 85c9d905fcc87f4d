"""Runs a coroutine from synchronous code, and lets it clean up when the process is stopped."""

import asyncio
import contextlib
import os
import signal
import threading
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


def run_to_end(work: Coroutine[Any, Any, T]) -> T:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        return _run_beside_loop(work)
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        return asyncio.run(work)  # the signal is not ours to handle
    termination = _Termination()
    try:
        return asyncio.run(termination.cancelling(work))
    finally:
        _restore_default()
        if termination.received:
            signal.raise_signal(signal.SIGTERM)


class _Termination:
    """By default SIGTERM would skip the clean-up, and leave a model server running."""

    received = False

    async def cancelling(self, work: Coroutine[Any, Any, T]) -> T:
        self._task = asyncio.create_task(work)
        signal.signal(signal.SIGTERM, self)
        return await self._task

    def __call__(self, *_: object) -> None:
        self.received = True
        _restore_default()  # a second one ends the process at once
        self._task.get_loop().call_soon_threadsafe(self._task.cancel)


def _restore_default() -> None:
    if isinstance(signal.getsignal(signal.SIGTERM), _Termination):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


if hasattr(os, "register_at_fork"):  # or an agent could not terminate its own workers
    os.register_at_fork(after_in_child=_restore_default)


def _run_beside_loop(work: Coroutine[Any, Any, T]) -> T:
    """A notebook's thread has a running loop already."""
    loop = asyncio.new_event_loop()
    task = loop.create_task(work)
    with contextlib.closing(loop), ThreadPoolExecutor(1) as pool:
        try:
            return pool.submit(loop.run_until_complete, task).result()
        finally:
            loop.call_soon_threadsafe(task.cancel)  # an interrupt stops the run too
