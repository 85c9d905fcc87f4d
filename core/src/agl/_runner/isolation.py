"""Finds the task that crashed a runner, by retrying each of its tasks in a separate process.

The runner that claimed the retry holds the lease, so it survives to report how that process ended.
"""

import asyncio
import contextlib
import dataclasses
import json
import time
from collections.abc import Awaitable, Callable

from agl._contracts.errors import AGLError, StaleAttemptError
from agl._contracts.executor import RunnerSpec
from agl._contracts.outcomes import failure
from agl._contracts.rollouts import RUNNER_FAILURES, Attempt, Claim, Outcome
from agl._contracts.store import RunnerStore
from agl._runner.attempt import finish
from agl._runner.child import RunnerProcess

FLAG = "--isolated"
HEARTBEAT_SECONDS = 0.5
_MOST_PROCESSES = 8
_SILENCE_SECONDS = 3.0


class CrashIsolator:
    def __init__(
        self, spec: RunnerSpec, store: RunnerStore, run_here: Callable[[Claim], Awaitable[None]]
    ) -> None:
        self._spec = dataclasses.replace(spec, concurrency=1, python=None)
        self._store = store
        self._run_here = run_here
        self._slots = asyncio.Semaphore(_MOST_PROCESSES)
        self._starting = asyncio.Lock()
        self._idle: list[RunnerProcess] = []
        self._suspects: set[asyncio.Task[None]] = set()
        """Retries that may be the cause of a crash. New tasks wait for them."""
        self._isolated = 0
        # A hung thread cannot be killed, so a retry after a timeout is isolated too.
        uses_threads = not spec.command and spec.concurrency > 1
        self._reasons = (*RUNNER_FAILURES, "timeout") if uses_threads else RUNNER_FAILURES

    async def run(self, claim: Claim) -> None:
        task, earlier = asyncio.current_task(), []
        assert task
        try:
            if claim.attempt.number > 1:
                self._suspects.add(task)
                earlier = (await self._store.attempts(claim.rollout.id))[:-1]
            if not earlier or earlier[-1].reason not in RUNNER_FAILURES:
                self._suspects.discard(task)
            if cause := next((each for each in earlier if each.reason in self._reasons), None):
                return await self._run_isolated(claim, cause, fresh=len(earlier) > 1)
        finally:
            self._suspects.discard(task)
        # Wait for the suspects: a new task could crash this runner, and lose their results.
        deadline = time.monotonic() + 2 * self._spec.lease
        while self._suspects and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        await self._run_here(claim)

    async def _run_isolated(self, claim: Claim, loss: Attempt, *, fresh: bool) -> None:
        """Blames the task only if it crashed a fresh process: another may corrupt a reused one."""
        self._isolated += 1
        try:
            async with self._slots:
                process, is_new = await self._process(fresh)
                outcome = await self._watch(process, claim, loss)
            if outcome and not is_new:
                outcome = failure("world", "runner_lost", outcome.error, retry=True)
        except AGLError as error:
            outcome = failure("world", "runner_lost", str(error), retry=True)
        finally:
            self._isolated -= 1
            while self._idle and not self._isolated:
                await self._idle.pop().stop()
        if outcome:
            with contextlib.suppress(StaleAttemptError):  # it had reported already
                await finish(self._store, claim, outcome)

    async def _process(self, fresh: bool) -> tuple[RunnerProcess, bool]:
        if fresh or not self._idle:
            async with self._starting:  # one at a time, since another may come free meanwhile
                if fresh or not self._idle:
                    process = RunnerProcess(self._spec, None, FLAG)
                    try:
                        await process.start()
                    except BaseException:
                        await process.stop()
                        raise
                    return process, True
        return self._idle.pop(), False

    async def _watch(self, process: RunnerProcess, claim: Claim, loss: Attempt) -> Outcome | None:
        """None if the process reported the outcome itself."""
        limit, task = claim.rollout.timeout, f"the task {json.dumps(claim.rollout.task):.200}"
        process.send({"key": claim.key, "cause": loss.error})
        try:
            while report := await process.receive(max(limit, _SILENCE_SECONDS)):
                if report["error"]:
                    raise AGLError(report["error"])
                if "reusable" in report:
                    self._idle += [process] * report["reusable"]
                    return None
            error = f"the process of {task} {await process.ending()}"
            return failure("policy", "process_died", error, retry=True)
        except TimeoutError:
            error = f"{task} froze its process, and gave no result within {limit:g} s"
            return failure("policy", "timeout", error, retry=True)
        finally:
            if process not in self._idle:
                await process.stop()
