"""Runs Python with limits on time, memory and output, and with no network or host files."""

import asyncio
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
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from agl import Retry, UsageError
from agl_environments import _seccomp
from agl_environments._deadline import Deadline

Sandbox = Literal["bubblewrap", "none"]
_OPT_OUT = 'or pass sandbox="none" to let the model\'s code use your files and network'
_FOLDER_BYTES = 64 * 2**20
_PYTHON = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
_START_SECONDS = 60
# More at once than there are cores would only slow each other.
free_core = threading.Semaphore(os.cpu_count() or 1)
_STARTED = b"\0"
_START = f"""
import os, resource, sys
for name, limit in dict(AS=int(sys.argv[1]), FSIZE=int(sys.argv[2]), NOFILE=64, CORE=0).items():
    resource.setrlimit(getattr(resource, "RLIMIT_" + name), (limit, limit))
os.write(1, {_STARTED})
exec(compile(sys.stdin.buffer.read(), "program.py", "exec"), dict(__name__="__main__"))
"""
# With one hash seed, a set has the same order in a solution, in its tests and in every rollout.
_VARIABLES = {"MALLOC_ARENA_MAX": "1", "PYTHONHASHSEED": "0"}

Process = subprocess.Popen[bytes]


@dataclass(frozen=True)
class Execution:
    output: str
    """Standard output and standard error together."""
    exit_code: int
    limit: Literal["time", "memory", "output"] | None = None
    """The limit that stopped it."""


@dataclass(frozen=True)
class Limits:
    seconds: float
    memory_mb: int
    output_bytes: int
    sandbox: Sandbox

    def check(self) -> None:
        if self.seconds <= 0 or self.memory_mb < 32 or self.output_bytes < 1:
            raise UsageError("seconds and output_bytes must be above 0, and memory_mb 32 or more")
        if self.sandbox not in ("bubblewrap", "none"):
            raise UsageError(f'sandbox is "bubblewrap" or "none", and not {self.sandbox!r}')
        if self.sandbox == "bubblewrap":
            if not (program := shutil.which("bwrap")) or not _seccomp.program():
                needs = "install bubblewrap (Linux, on x86-64 or ARM64)"
                raise UsageError(f"there is no sandbox to run code in: {needs}, {_OPT_OUT}")
            _check_it_starts(program)


def run_python(
    code: str,
    *,
    seconds: float = 5.0,
    memory_mb: int = 256,
    output_bytes: int = 65_536,
    sandbox: Sandbox = "bubblewrap",
) -> Execution:
    """The program has the standard library, and an empty folder that is then thrown away.

    Raises `agl.Retry` if the sandbox does not start.
    """
    limits = Limits(seconds, memory_mb, output_bytes, sandbox)
    limits.check()
    with free_core, started(code, limits) as process:
        return watch(process, limits)


@functools.cache
def _check_it_starts(program: str) -> None:
    try:
        with started("", Limits(1, 256, 1, "bubblewrap")):
            pass
    except Retry as error:
        raise UsageError(
            f"{program} fails here ({error}): allow user namespaces, {_OPT_OUT}"
        ) from None


def _bubblewrap_command(filter_file: int) -> list[str]:
    flags = [str(shutil.which("bwrap")), "--unshare-all", "--die-with-parent", "--cap-drop", "ALL"]
    own = str(Path(sys.base_prefix, "lib").resolve())
    for path in dict.fromkeys(("/lib", "/lib64", "/usr/lib", "/usr/lib64", own, _PYTHON)):
        flags += ["--ro-bind-try", path, path]
    flags += ["--dev", "/dev", "--size", str(_FOLDER_BYTES), "--tmpfs", "/work", "--chdir", "/work"]
    return [*flags, "--remount-ro", "/dev", "--remount-ro", "/", "--seccomp", str(filter_file)]


@contextlib.contextmanager
def started(code: str, limits: Limits, descriptors: Sequence[int] = ()) -> Iterator[Process]:
    """Whatever fails before the code's first line is not the code's fault, and raises Retry."""
    with contextlib.ExitStack() as stack:
        try:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            source = stack.enter_context(_anonymous_file(code.encode(errors="replace")))
            calls = stack.enter_context(_anonymous_file(_seccomp.program() or b""))
            command = _bubblewrap_command(calls) if limits.sandbox == "bubblewrap" else []
            command += [_PYTHON, "-P", "-S", "-B", "-u", "-X", "utf8", "-c", _START]
            process = subprocess.Popen(
                [*command, str(limits.memory_mb * 2**20), str(_FOLDER_BYTES)],
                stdin=source,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                cwd=folder,
                env=_VARIABLES | {"LD_LIBRARY_PATH": f"{sys.base_prefix}/lib"},
                pass_fds=[calls, *descriptors],
                start_new_session=True,
            )
        except OSError as error:
            raise Retry(f"the sandbox does not start: {error}") from error
        stack.enter_context(process)
        stack.callback(kill, process)
        printed = b""
        for byte in _output([process], Deadline(_START_SECONDS), size=1):
            if byte == _STARTED:
                break
            printed += byte
        else:
            raise Retry(f"the sandbox does not start: {printed.decode(errors='replace').strip()}")
        yield process


def watch(process: Process, limits: Limits, others: Sequence[Process] = ()) -> Execution:
    """Until it ends or goes over a limit. What `others` print counts as its output."""
    deadline = Deadline(limits.seconds, [each.pid for each in (process, *others)])
    output, limit = b"", None
    for more in _output([process, *others], deadline):
        if len(output := output + more) > limits.output_bytes:
            limit = "output"
            break
    else:
        while process.poll() is None and (left := deadline.left()):
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(left)
        limit = "time" if process.returncode is None else None
    kill(process)
    exit_code, text = process.wait(), output[: limits.output_bytes].decode(errors="replace")
    if not limit and exit_code and text.rstrip().endswith("MemoryError"):
        limit = "memory"
    return Execution(text, exit_code or int(bool(limit)), limit)


def _output(
    processes: Sequence[Process], deadline: Deadline, size: int = 65_536
) -> Iterator[bytes]:
    """Yields output as it arrives, until the first process closes its own."""
    with selectors.DefaultSelector() as selector:
        for process in processes:
            assert process.stdout
            selector.register(process.stdout, selectors.EVENT_READ)
        while left := deadline.left():
            for ready, _ in selector.select(left):
                if more := os.read(ready.fd, size):
                    yield more
                elif ready.fileobj is processes[0].stdout:
                    return
                else:
                    selector.unregister(ready.fileobj)


@contextlib.contextmanager
def _anonymous_file(content: bytes) -> Iterator[int]:
    """The descriptor of a file that has no name."""
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(content)
        file.seek(0)
        yield file.fileno()


def kill(process: "Process | asyncio.subprocess.Process") -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
