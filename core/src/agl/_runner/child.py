"""A runner's process, as the process that started it sees it."""

import asyncio
import contextlib
import json
import logging
import os
import secrets
import signal
import sys
from asyncio.subprocess import PIPE, Process
from pathlib import Path
from typing import Any

from agl._contracts.errors import AGLError, UsageError
from agl._contracts.executor import RunnerSpec
from agl._contracts.installing import install_command
from agl._runner import watchdog
from agl._storage.opening import SECRET_VARIABLES

logger = logging.getLogger("agl")

_LOG_BYTES = 8 * 2**20


class RunnerProcess:
    def __init__(self, spec: RunnerSpec, log_file: Path | None, *arguments: str) -> None:
        self._spec = spec
        self._log_file = log_file
        self._arguments = arguments
        self._process: Process | None = None
        self._watchdog: Process | None = None
        self._logging: asyncio.Task[None] | None = None
        self._printed = b"" if log_file else b"see above"

    async def start(self) -> None:
        python, mark = (
            self._spec.python or sys.executable,
            f"AGL_RUNNER_{secrets.token_hex(8).upper()}",
        )
        # -P keeps the user's files from shadowing the modules that the runner itself imports.
        process = self._process = await asyncio.create_subprocess_exec(
            *(python, "-P", "-u", "-m", "agl._runner", *self._arguments),
            stdin=PIPE,
            stdout=PIPE,
            stderr=PIPE if self._log_file else None,
            env=_environment() | {mark: "1"},
            start_new_session=True,
            limit=2**22,
        )
        self._watchdog = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", watchdog.__file__, str(process.pid), mark),
            stdin=PIPE,
            stdout=asyncio.subprocess.DEVNULL,
            start_new_session=True,
        )
        if process.stderr and self._log_file:
            self._logging = asyncio.create_task(self._keep_log(process.stderr, self._log_file))
        self.send(vars(self._spec))
        if not (report := await self.receive(None)):
            ending = await self.ending()
            await self.stop()
            last = self._printed.decode(errors="replace").strip().rpartition("\n")[2]
            if self._spec.python and "No module named 'agl'" in last:
                fix = install_command("agl-core", python=self._spec.python)
                raise UsageError(f"{self._spec.python} lacks AGL: {fix}")
            raise UsageError(f"the runner {ending} while loading the agent: {last}")
        if report["error"]:
            raise UsageError(report["error"])

    def send(self, message: Any) -> None:
        if self._process and self._process.stdin:
            self._process.stdin.write(json.dumps(message).encode() + b"\n")

    async def receive(self, seconds: float | None) -> dict[str, Any] | None:
        """Its next report, or None once it has ended. Raises TimeoutError."""
        assert self._process and self._process.stdout
        # Python 3.11's wait_for loses a cancellation that comes with the result.
        async with asyncio.timeout(seconds):
            line = await self._process.stdout.readline()
        return json.loads(line) if line.endswith(b"\n") else None

    async def ending(self) -> str:
        """Describes how the process ended. Call it after `receive` has returned None."""
        code = await self._exit_code()
        if code is None or code >= 0:
            return f"exited with code {code}"
        return f"was killed by {next((s.name for s in signal.Signals if s == -code), -code)}"

    async def wait(self) -> None:
        with contextlib.suppress(TimeoutError):  # by then its leases have expired
            while report := await self.receive(2 * self._spec.lease):
                if report["error"]:
                    raise AGLError(f"a runner failed: {report['error']}")
            if await self._exit_code():
                logger.warning("A runner %s. Its rollouts run again, apart.", await self.ending())

    async def drain(self) -> None:
        self.send("drain")

    async def stop(self) -> None:
        for process in filter(None, (self._process, self._watchdog)):
            assert process.stdin
            process.stdin.close()
        if self._watchdog:
            await self._watchdog.wait()
        if self._process:
            if await self._exit_code() is None:
                self._process.kill()
            with contextlib.suppress(TimeoutError):  # an escaped child may hold its pipes open
                await asyncio.wait_for(self._process.wait(), 2)
        if self._logging:
            await asyncio.wait([self._logging], timeout=1)
            self._logging.cancel()

    async def _exit_code(self) -> int | None:
        """Polls, since `wait` also waits for the children that share its pipes."""
        assert self._process
        for _ in range(200):
            if self._process.returncode is not None:
                break
            await asyncio.sleep(0.01)
        return self._process.returncode

    async def _keep_log(self, printed: asyncio.StreamReader, path: Path) -> None:
        """A full log becomes runner.log.1, in place of the last."""
        while chunk := await printed.read(2**20):
            self._printed = (self._printed + chunk[-4000:])[-4000:]
            with contextlib.suppress(OSError):  # a full disk must not fail the agent's prints
                with path.open("ab") as log:
                    log.write(chunk)
                if path.stat().st_size > _LOG_BYTES:
                    path.replace(f"{path}.1")
                    path.touch()


def _environment() -> dict[str, str]:
    # The spec carries the store's secret, so the agent need not see it.
    env = {k: v for k, v in os.environ.items() if k not in SECRET_VARIABLES}
    env.setdefault("PYTHONIOENCODING", "utf-8")  # or a print can fail a rollout, by locale
    for name in ("no_proxy", "NO_PROXY"):  # a proxy cannot reach the gateway's loopback
        listed = os.environ.get(name) or os.environ.get(name.swapcase(), "")
        env[name] = listed if listed == "*" else ",".join(filter(None, (listed, "127.0.0.1")))
    return env
