"""Computes on only as many cores as other programs leave free.

A kernel's threads all wait for the slowest. If one must share its core, each of the hundreds of
kernels in a pass waits for the operating system to come round to it.
"""

import functools
import os
import time
from typing import NamedTuple

import psutil
import torch

_WINDOW_SECONDS = 1.0


class _Reading(NamedTuple):
    at: float
    others_seconds: float
    """The CPU time that all other processes have had, on the cores that this one may use."""
    cores: int


def _read() -> _Reading:
    times = psutil.cpu_times(percpu=True)
    if hasattr(os, "sched_getaffinity"):
        allowed = os.sched_getaffinity(0)
        times = [each for core, each in enumerate(times) if core in allowed] or times
    busy = sum(each.user + each.system + getattr(each, "nice", 0) for each in times)
    return _Reading(time.monotonic(), busy - time.process_time(), len(times))


@functools.cache
def most_threads() -> int:
    """torch's own choice, or the user's, before any change of ours."""
    return torch.get_num_threads()


class FreeCores:
    def __init__(self) -> None:
        self._most, self._last = most_threads(), _read()

    def adjust(self) -> None:
        """Call it between passes, on the thread that computes."""
        if self._most == 1 or time.monotonic() - self._last.at < _WINDOW_SECONDS:
            return
        last, self._last = self._last, (now := _read())
        taken = (now.others_seconds - last.others_seconds) / (now.at - last.at)
        self._use(max(1, min(self._most, round(now.cores - taken))))

    def restore(self) -> None:
        self._use(self._most)

    def _use(self, threads: int) -> None:
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)
