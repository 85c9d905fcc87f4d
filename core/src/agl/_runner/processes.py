"""The `local` executor: each runner is a fresh Python process, on every platform."""

import shutil
from pathlib import Path

from agl._contracts.errors import UsageError
from agl._contracts.executor import RunnerSpec
from agl._runner.child import RunnerProcess
from agl._runner.fleet import Fleet


class ProcessExecutor(Fleet):
    def __init__(self, spec: RunnerSpec, bounds: tuple[int, int], log_file: Path | None) -> None:
        if callable(spec.agent) or callable(spec.reward):
            raise UsageError("the local executor imports its functions: pass 'file.py:function'")
        if spec.python and not shutil.which(spec.python):
            raise UsageError(f"python={spec.python}: no such program; name an environment's python")
        super().__init__(spec, bounds, lambda: RunnerProcess(spec, log_file))
