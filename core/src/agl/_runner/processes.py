"""The `local` executor: each runner is a fresh Python process, on every platform."""

import asyncio
import contextlib
import json
import logging
import shutil
import sys
from asyncio.subprocess import PIPE, Process
from pathlib import Path

from agl._errors import AGLError, UsageError
from agl._interfaces import RunnerSpec

logger = logging.getLogger("agl")


class ProcessExecutor:
    def __init__(self, spec: RunnerSpec, runners: int, log_file: Path) -> None:
        if callable(spec.agent) or callable(spec.reward):
            raise UsageError("the local executor imports its functions: pass 'file.py:function'")
        if spec.python and not shutil.which(spec.python):
            raise UsageError(f"python={spec.python}: no such program; name an environment's python")
        self._spec = spec
        self._runners = runners
        self._log_file = log_file
        self._processes: dict[int, Process] = {}

    async def start(self) -> None:
        starts = (self._start(slot) for slot in range(self._runners))
        for result in await asyncio.gather(*starts, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result

    async def watch(self) -> None:
        keepers = [asyncio.create_task(self._keep(slot)) for slot in self._processes]
        try:
            await asyncio.gather(*keepers)
        finally:
            for keeper in keepers:
                keeper.cancel()

    async def stop(self) -> None:
        await asyncio.gather(*map(_end, self._processes.values()))

    async def _start(self, slot: int) -> None:
        # -P keeps the user's files from shadowing the modules that the runner itself imports.
        command = (self._spec.python or sys.executable, "-P", "-u", "-m", "agl._runner")
        with self._log_file.open("ab") as log:
            process = self._processes[slot] = await asyncio.create_subprocess_exec(
                *command, stdin=PIPE, stdout=PIPE, stderr=log, start_new_session=True, limit=2**24
            )
        assert process.stdin and process.stdout
        process.stdin.write(json.dumps(vars(self._spec)).encode() + b"\n")
        line = await process.stdout.readline()
        if not line:
            code = await process.wait()
            last = self._log_file.read_text(errors="replace").strip().rpartition("\n")[2]
            if self._spec.python and "No module named 'agl'" in last:
                raise UsageError(f"{self._spec.python} lacks AGL: install agl-core there")
            raise UsageError(f"the runner exited with {code} while loading the agent: {last}")
        if error := json.loads(line)["error"]:
            raise UsageError(error)

    async def _keep(self, slot: int) -> None:
        while True:
            process = self._processes[slot]
            assert process.stdout
            with contextlib.suppress(TimeoutError):  # silent for so long, its leases are gone
                while line := await asyncio.wait_for(
                    process.stdout.readline(), 2 * self._spec.lease
                ):
                    if error := json.loads(line)["error"]:
                        raise AGLError(f"a runner failed: {error}")
            await _end(process)
            logger.warning("Replacing a runner that died or hung; see %s", self._log_file)
            await self._start(slot)


async def _end(process: Process) -> None:
    assert process.stdin
    process.stdin.close()
    try:
        await asyncio.wait_for(process.wait(), 5)
    except TimeoutError:
        process.kill()
        await process.wait()
