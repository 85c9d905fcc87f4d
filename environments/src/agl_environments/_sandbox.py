"""Runs Python with limits on time, memory and output, and with no network or host files."""

import contextlib
import functools
import os
import selectors
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from agl import UsageError
from agl_environments import _seccomp

Sandbox = Literal["bubblewrap", "none"]
_OPT_OUT = 'or pass sandbox="none" to let the model\'s code use your files and network'
_FOLDER_BYTES = 64 * 2**20
_PYTHON = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
# With more at once than there are cores, a right answer would run out of time.
_room = threading.Semaphore(os.cpu_count() or 1)
_START = """
import resource, sys
for name, limit in dict(AS=int(sys.argv[1]), FSIZE=int(sys.argv[2]), NOFILE=64, CORE=0).items():
    resource.setrlimit(getattr(resource, "RLIMIT_" + name), (limit, limit))
exec(compile(sys.stdin.buffer.read(), "program.py", "exec"), {"__name__": "__main__"})
"""


@dataclass(frozen=True)
class Execution:
    output: str
    """Standard output and standard error together."""
    exit_code: int
    limit: Literal["time", "memory", "output"] | None = None
    """The limit that stopped it."""


def run_python(
    code: str,
    *,
    seconds: float = 5.0,
    memory_mb: int = 256,
    output_bytes: int = 65_536,
    sandbox: Sandbox = "bubblewrap",
) -> Execution:
    """The program has the standard library, and an empty folder that is then thrown away."""
    if seconds <= 0 or memory_mb < 32 or output_bytes < 1:
        raise UsageError("seconds and output_bytes must be above 0, and memory_mb 32 or more")
    check(sandbox)
    with _room:
        return _run(code, seconds, memory_mb, output_bytes, sandbox)


def check(sandbox: str) -> None:
    if sandbox not in ("bubblewrap", "none"):
        raise UsageError(f'sandbox is "bubblewrap" or "none", and not {sandbox!r}')
    if sandbox == "bubblewrap":
        if not (program := shutil.which("bwrap")) or not _seccomp.program():
            needs = "install bubblewrap (Linux, on x86-64 or ARM64)"
            raise UsageError(f"there is no sandbox to run code in: {needs}, {_OPT_OUT}")
        _check_it_starts(program)


@functools.cache
def _check_it_starts(program: str) -> None:
    """Or its failure would pass for the model's, and every reward would be 0."""
    if (trial := _run("", 60, 256, 2000, "bubblewrap")).exit_code:
        cause = trial.output.strip()
        raise UsageError(f"{program} fails here ({cause}): allow user namespaces, {_OPT_OUT}")


def _walls(filter_file: int) -> list[str]:
    flags = [str(shutil.which("bwrap")), "--unshare-all", "--die-with-parent", "--cap-drop", "ALL"]
    own = str(Path(sys.base_prefix, "lib").resolve())
    for path in dict.fromkeys(("/lib", "/lib64", "/usr/lib", "/usr/lib64", own, _PYTHON)):
        flags += ["--ro-bind-try", path, path]
    flags += ["--dev", "/dev", "--size", str(_FOLDER_BYTES), "--tmpfs", "/work", "--chdir", "/work"]
    return [*flags, "--remount-ro", "/dev", "--remount-ro", "/", "--seccomp", str(filter_file)]


def _run(code: str, seconds: float, memory_mb: int, most: int, sandbox: str) -> Execution:
    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryFile(buffering=0) as source,
        tempfile.TemporaryFile(buffering=0) as calls,
    ):
        for file, content in ((source, code.encode(errors="replace")), (calls, _seccomp.program())):
            file.write(content or b"")
            file.seek(0)
        command = _walls(calls.fileno()) if sandbox == "bubblewrap" else []
        command += [_PYTHON, "-I", "-S", "-B", "-u", "-X", "utf8", "-c", _START]
        with subprocess.Popen(
            [*command, str(memory_mb * 2**20), str(_FOLDER_BYTES)],
            stdin=source,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=folder,
            env={"MALLOC_ARENA_MAX": "1", "LD_LIBRARY_PATH": f"{sys.base_prefix}/lib"},
            pass_fds=[calls.fileno()],
            start_new_session=True,
        ) as process:
            try:
                output, limit = _watch(process, time.monotonic() + seconds, most)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
    text = output[:most].decode(errors="replace")
    if not limit and process.returncode and text.rstrip().endswith("MemoryError"):
        limit = "memory"
    return Execution(text, process.returncode or int(bool(limit)), limit)


def _watch(
    process: subprocess.Popen[bytes], deadline: float, most: int
) -> tuple[bytes, Literal["time", "memory", "output"] | None]:
    assert process.stdout
    output = b""
    with selectors.DefaultSelector() as selector:
        selector.register(process.stdout, selectors.EVENT_READ)
        while (left := deadline - time.monotonic()) > 0 and selector.select(left):
            if not (more := os.read(process.stdout.fileno(), 65_536)):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(left)
                    return output, None
                break
            if len(output := output + more) > most:
                return output, "output"
    return output, "time"
