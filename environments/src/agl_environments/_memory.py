"""The memory that workspaces may use, together and each."""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil

_POLL_SECONDS = 0.25


def available() -> int:
    """In bytes. A container's limit may be far below the machine's memory."""
    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):
        return min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free


@contextlib.contextmanager
def limited(pid: int, megabytes: int) -> Iterator[threading.Event]:
    """Kills the process and its descendants once they hold more together, and sets the event.

    A limit on address space will not do: node reserves many gigabytes that it never uses.
    """
    ended, exceeded = threading.Event(), threading.Event()

    def watch() -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            root = psutil.Process(pid)
            while not ended.wait(_POLL_SECONDS):
                tree = [root, *root.children(recursive=True)]
                if sum(map(_held, tree)) > megabytes * 2**20:
                    exceeded.set()
                    for process in tree:
                        with contextlib.suppress(psutil.Error):
                            process.kill()
                    return

    threading.Thread(target=watch, name="agl-memory", daemon=True).start()
    try:
        yield exceeded
    finally:
        ended.set()


def _held(process: psutil.Process) -> int:
    """Without the pages of programs and libraries, which all workspaces share."""
    try:
        memory = process.memory_info()
    except psutil.Error:
        return 0
    return memory.rss - getattr(memory, "shared", 0)
