"""A runner inside a Ray actor."""

import asyncio
import os
import shutil
import sys
import threading
import time

from agl import AGLError
from agl.plugin import RunnerSpec, run_runner

_LOG_BYTES = 8 * 2**20


class Runner:
    """Runs on a thread of its own, so that the actor answers however busy the agent keeps it."""

    def __init__(self, spec: RunnerSpec, folder: str | None, log_file: str | None) -> None:
        if folder:
            os.chdir(folder)
        self._log = open(log_file, "a", buffering=1) if log_file else None  # noqa: SIM115
        if self._log:
            sys.stdout = sys.stderr = self._log
        # A client built at import time refuses to exist without a key.
        os.environ["OPENAI_API_KEY"] = os.environ.get("OPENAI_API_KEY") or "set-by-agl"
        self._alive_at: float | None = None
        self._error: str | None = None
        self._draining = False
        self._thread = threading.Thread(target=self._run, args=(spec,), daemon=True)
        self._thread.start()

    def state(self) -> tuple[bool, float | None, str | None]:
        """(is it running, seconds since its last heartbeat or None while it loads, its error)."""
        silence = self._alive_at and time.monotonic() - self._alive_at
        return self._thread.is_alive(), silence, self._error

    def drain(self) -> None:
        self._draining = True

    def _run(self, spec: RunnerSpec) -> None:
        def alive() -> None:
            self._alive_at = time.monotonic()
            if self._log and os.fstat(self._log.fileno()).st_size > _LOG_BYTES:
                # Copied, since the other actors hold the same file open.
                shutil.copyfile(self._log.name, f"{self._log.name}.1")
                self._log.truncate(0)

        try:
            asyncio.run(run_runner(spec, alive, lambda: self._draining))
        except AGLError as error:
            self._error = str(error)
