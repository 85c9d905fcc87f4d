"""A time limit that excludes waiting for a CPU, so that correct code passes on a busy machine."""

import contextlib
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

_LONGEST = 20  # times the limit, since a program's own threads can keep it waiting
_SHORTEST_EXTENSION = 0.01


class Deadline:
    def __init__(self, seconds: float, pids: Sequence[int] = ()) -> None:
        self._pids = pids
        self._end = self._plain_end = time.monotonic() + seconds
        self._latest_end = time.monotonic() + _LONGEST * seconds

    def left(self) -> float:
        """In seconds. 0 once it has passed."""
        if (now := time.monotonic()) >= self._end:
            end = min(self._plain_end + sum(map(_waited, self._pids)), self._latest_end)
            if end - now > _SHORTEST_EXTENSION:
                self._end = end
        return max(self._end - now, 0)


def _waited(pid: int) -> float:
    """The seconds for which it and its descendants were ready to run, and did not. Linux only."""
    seconds = 0.0
    with contextlib.suppress(psutil.Error, OSError):
        for each in (process := psutil.Process(pid), *process.children(recursive=True)):
            seconds += int(Path(f"/proc/{each.pid}/schedstat").read_text().split()[1]) / 1e9
    return seconds
