"""The `local` executor: each runner is a fresh Python process, on every platform."""

import asyncio
import contextlib
import json
import os
import shutil
import sys
from asyncio.subprocess import PIPE, Process
from pathlib import Path

from agl._errors import AGLError, UsageError
from agl._interfaces import RunnerSpec
from agl._runner.fleet import Fleet
from agl._stores import SECRET_VARIABLES


class ProcessExecutor(Fleet):
    def __init__(self, spec: RunnerSpec, bounds: tuple[int, int], log_file: Path | None) -> None:
        if callable(spec.agent) or callable(spec.reward):
            raise UsageError("the local executor imports its functions: pass 'file.py:function'")
        if spec.python and not shutil.which(spec.python):
            raise UsageError(f"python={spec.python}: no such program; name an environment's python")
        super().__init__(spec, bounds, lambda: _RunnerProcess(spec, log_file))


class _RunnerProcess:
    def __init__(self, spec: RunnerSpec, log_file: Path | None) -> None:
        self._spec = spec
        self._log_file = log_file
        self._process: Process | None = None

    async def start(self) -> None:
        # -P keeps the user's files from shadowing the modules that the runner itself imports.
        command = (self._spec.python or sys.executable, "-P", "-u", "-m", "agl._runner")
        # The spec carries the store's secret, so the agent need not see it.
        env = {k: v for k, v in os.environ.items() if k not in SECRET_VARIABLES}
        env.setdefault("PYTHONIOENCODING", "utf-8")  # or a print can fail a rollout, by locale
        for name in ("no_proxy", "NO_PROXY"):  # a proxy cannot reach the gateway's loopback
            listed = os.environ.get(name) or os.environ.get(name.swapcase(), "")
            env[name] = listed if listed == "*" else ",".join(filter(None, (listed, "127.0.0.1")))
        with self._log_file.open("ab") if self._log_file else contextlib.nullcontext() as log:
            process = self._process = await asyncio.create_subprocess_exec(
                *command,
                stdin=PIPE,
                stdout=PIPE,
                stderr=log,
                env=env,
                start_new_session=True,
                limit=2**24,
            )
        assert process.stdin and process.stdout
        process.stdin.write(json.dumps(vars(self._spec)).encode() + b"\n")
        line = await process.stdout.readline()
        if not line:
            code = await process.wait()
            printed = self._log_file.read_text(errors="replace") if self._log_file else "see above"
            last = printed.strip().rpartition("\n")[2]
            if self._spec.python and "No module named 'agl'" in last:
                raise UsageError(f"{self._spec.python} lacks AGL: install agl-core there")
            raise UsageError(f"the runner exited with {code} while loading the agent: {last}")
        if error := json.loads(line)["error"]:
            raise UsageError(error)

    async def wait(self) -> None:
        assert self._process and self._process.stdout
        reports = self._process.stdout
        with contextlib.suppress(TimeoutError):  # silent for so long, its leases are gone
            while line := await asyncio.wait_for(reports.readline(), 2 * self._spec.lease):
                if error := json.loads(line)["error"]:
                    raise AGLError(f"a runner failed: {error}")

    async def drain(self) -> None:
        if self._process and self._process.stdin:
            self._process.stdin.write(b"drain\n")

    async def stop(self) -> None:
        if not (process := self._process):
            return
        assert process.stdin
        process.stdin.close()
        try:
            await asyncio.wait_for(process.wait(), 5)
        except TimeoutError:
            process.kill()
            await process.wait()
