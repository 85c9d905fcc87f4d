"""A `vllm serve` of our own, on a free loopback port."""

import asyncio
import contextlib
import logging
import os
import re
import secrets
import shutil
import signal
import socket
import sys
import sysconfig
import tempfile
import time
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path

from agl import UsageError

logger = logging.getLogger("agl")

# Without VLLM_HOST_IP, vLLM finds its own address by opening a socket towards a public one.
_DEFAULTS = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
# Stops the server when its standard input closes, so even a killed trainer frees the GPU.
_SUPERVISOR = """
import os, signal, subprocess, sys, threading, time
def end():
    os.read(0, 1)
    signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
def stop(*_):
    os.killpg(0, signal.SIGTERM)
    threading.Timer(10, os.killpg, (0, signal.SIGKILL)).start()
server = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
signal.signal(signal.SIGUSR1, stop)
threading.Thread(target=end, daemon=True).start()
os._exit(server.wait() & 255)
"""


def find_program(name: str) -> str:
    if found := shutil.which(name) or shutil.which(name, path=sysconfig.get_path("scripts")):
        return found
    raise UsageError(
        f"there is no program {name!r}: install vllm, set vllm_program to the one in its own "
        "environment, or join a server with --endpoint"
    )


class Server:
    def __init__(self) -> None:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self._port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{self._port}"
        self.key = secrets.token_hex(24)
        self._was_ready = False
        self._process: asyncio.subprocess.Process | None = None

    async def start(self, command: list[str], env: Mapping[str, str]) -> None:
        ours = {"VLLM_API_KEY": self.key, "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
        with tempfile.NamedTemporaryFile(prefix="agl-vllm-", suffix=".log", delete=False) as log:
            self._log = Path(log.name)
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-I", "-c", _SUPERVISOR, *command),
                *("--host=127.0.0.1", f"--port={self._port}"),
                stdin=asyncio.subprocess.PIPE,
                stdout=log,
                stderr=log,
                env={**_DEFAULTS, **os.environ, **env, **ours},
                start_new_session=True,
            )

    async def wait_until(self, is_up: Callable[[], Awaitable[bool]], seconds: float) -> None:
        assert self._process
        deadline = time.monotonic() + seconds
        while not await is_up():
            ended = self._process.returncode is not None
            if ended or time.monotonic() > deadline:
                what = "ended" if ended else "was not ready within vllm_start_seconds"
                raise UsageError(f"vLLM {what}. Its log is {self._log}, and says:\n{self._cause()}")
            await asyncio.sleep(0.1)
        self._was_ready = True

    def _cause(self) -> str:
        """The log's first errors too, since its last lines say only that a worker failed."""
        lines = self._log.read_text(errors="replace").splitlines()
        errors = [line for line in lines[:-10] if re.search(r"\w(Error|Exception): ", line)]
        return "\n".join([*errors[:3], *lines[-10:]])

    async def stop(self) -> None:
        if process := self._process:
            assert process.stdin
            if self._was_ready and process.returncode is None:
                self._log.unlink(missing_ok=True)
            elif self._was_ready:
                logger.warning("vLLM ended by itself. Its log is %s", self._log)
            process.stdin.close()
            await process.wait()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its workers
