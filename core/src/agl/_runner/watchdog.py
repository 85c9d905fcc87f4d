"""Kills a runner and its descendants when the runner's parent exits, or closes our input.

It runs as a script beside each runner, whose own threads cannot act while C code holds the GIL.
"""

import contextlib
import os
import signal
import sys
from collections.abc import Iterable


def kill_trees(pids: Iterable[int]) -> None:
    for pid in pids:
        import psutil  # not before it is needed: a watchdog sits idle for the whole run

        with contextlib.suppress(psutil.Error):
            parent = psutil.Process(pid)
            for process in (parent, *parent.children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    process.kill()


def _watch(runner: int, mark: str) -> None:
    """`mark` is a variable that the runner's descendants inherit, whatever group they move to."""
    sys.stdin.read()
    import psutil

    processes = psutil.process_iter(["environ"])
    kill_trees([each.pid for each in processes if mark in (each.info["environ"] or ())])
    if os.name == "posix":
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(runner, signal.SIGKILL)


if __name__ == "__main__":
    _watch(int(sys.argv[1]), sys.argv[2])
