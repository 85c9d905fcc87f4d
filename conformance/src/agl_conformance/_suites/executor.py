"""The rules for an executor. Its runners work through a queue in a real store."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from agl import UsageError
from agl.plugin import Executor, Resource, Rollout, RunnerSpec, Store, load_plugin
from agl_conformance._rules import Broken, NotApplicable, Subject, Suite, expect, expect_equal

suite = Suite()

_RUN = "conformance"
_AGENT = """
import os, pathlib, subprocess, sys, time

def solve(task):
    mark = pathlib.Path(task["mark"])
    if task.get("dies") and not mark.exists() and os.getpid() != task["checker"]:
        mark.touch()
        os._exit(1)
    if task.get("crashes") == task["n"] and os.getpid() != task["checker"]:
        os._exit(3)
    if task.get("hangs"):
        beat = "for _ in range(50): print(flush=True); time.sleep(0.1)"
        with mark.open("a") as beats:
            subprocess.run([sys.executable, "-c", "import time" + os.linesep + beat], stdout=beats)
    while task.get("waits") and not mark.exists():
        time.sleep(0.05)
    time.sleep(task.get("seconds", 0))
    return task["n"]
"""


@dataclass(frozen=True)
class _Fixture:
    subject: Subject
    store: Store
    executor: Executor

    @property
    def patience(self) -> float:
        return float(self.subject.settings.get("patience", 90))

    async def enqueue(
        self, count: int, timeout: float = 600, tries: int = 3, **task: Any
    ) -> list[str]:
        task |= {"mark": str(self.subject.folder / "mark"), "checker": os.getpid()}
        rollouts = [
            Rollout(
                os.urandom(8).hex(),
                _RUN,
                task | {"n": n},
                resources={"llm": 0},
                timeout=timeout,
                max_attempts=tries,
            )
            for n in range(count)
        ]
        await self.store.enqueue(rollouts)
        return [rollout.id for rollout in rollouts]

    async def drain(self) -> int:
        """Wait for the queue, and return the most rollouts that ran at once."""
        most, patience = 0, self.patience
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(patience):
                while await self.store.unfinished(_RUN):
                    most = max(most, (await self.store.count(_RUN, "status")).get("running", 0))
                    await self.store.expire(_RUN)
                    await asyncio.sleep(0.02)
                return most
        raise Broken(f"after {patience:g} s: {await self.store.count(_RUN, 'status')}")


@contextlib.asynccontextmanager
async def _running(
    subject: Subject, source: str = _AGENT, bounds: tuple[int, int] = (1, 1), **limits: Any
) -> AsyncIterator[_Fixture]:
    path = subject.folder / f"agent_{os.urandom(4).hex()}.py"
    path.write_text(source)
    url = f"sqlite:///{subject.folder / 'store.db'}"
    spec = RunnerSpec(_RUN, url, "unused:/v1", f"{path}:solve", adapters=[], **limits)
    async with contextlib.AsyncExitStack() as stack:
        store = load_plugin("store", "sqlite")(url)
        await store.open()
        stack.push_async_callback(store.close)
        await store.put_resource(_RUN, Resource("llm", "model", "none"))
        executor = subject.plugin(spec, bounds, subject.folder / "runner.log")
        stack.push_async_callback(executor.stop)
        await executor.start()
        watching = asyncio.create_task(executor.watch())
        try:
            yield _Fixture(subject, store, executor)
        finally:
            watching.cancel()
            await asyncio.gather(watching, return_exceptions=True)


@suite.rule(fix="Have each runner call agl.plugin.run_runner with the spec.")
async def rollouts(subject: Subject) -> None:
    """Every queued rollout runs once."""
    async with _running(subject, bounds=(2, 2)) as fixture:
        ids = await fixture.enqueue(20)
        await fixture.drain()
        rewards = [rollout.reward for rollout in await fixture.store.rollouts(ids)]
        expect_equal(rewards, list(range(20)), "the rewards")
        expect_equal({len(await fixture.store.attempts(id)) for id in ids}, {1}, "attempts at each")


@suite.rule(fix="Pass the spec's `concurrency` on unchanged, to as many runners as were asked for.")
async def concurrency(subject: Subject) -> None:
    """Rollouts run side by side, up to the limit."""
    async with _running(subject, bounds=(2, 2), concurrency=2) as fixture:
        await fixture.enqueue(8, seconds=0.7)
        expect_equal(await fixture.drain(), 4, "the most at once, with 2 runners of 2")


@suite.rule(fix="Wait in `start` until the agent is loaded, and raise the runner's UsageError.")
async def bad_agent(subject: Subject) -> None:
    """An agent that fails to import is reported by `start`, with its error."""
    try:
        async with _running(subject, "import a_module_that_is_missing"):
            raise Broken("`start` returned")
    except UsageError as error:
        expect("a_module_that_is_missing" in str(error), f"the error hides the cause: {error}")


@suite.rule(fix="In `watch`, start a new runner for each that dies.", optional=True)
async def replacement(subject: Subject) -> None:
    """A runner that dies is replaced, and its rollout runs again."""
    async with _running(subject, lease=2.0) as fixture:
        (id,) = await fixture.enqueue(1, dies=True)
        await fixture.drain()
        statuses = [attempt.status for attempt in await fixture.store.attempts(id)]
        expect_equal(statuses, ["expired", "succeeded"], "the attempts")


@suite.rule(fix="Replace a runner that dies, and pass run_runner the agent's name.", optional=True)
async def isolation(subject: Subject) -> None:
    """A task that ends its process fails alone, and the error gives the exit code."""
    if reason := getattr(subject.plugin, "unsupported", {}).get("replacement"):
        raise NotApplicable(reason)
    async with _running(subject, lease=2.0) as fixture:
        ids = await fixture.enqueue(3, tries=2, crashes=1, seconds=0.3)
        await fixture.drain()
        ended = await fixture.store.rollouts(ids)
        expect_equal([rollout.reward for rollout in ended], [0, None, 2], "the rewards")
        expect("code 3" in (ended[1].error or ""), f"the error is {ended[1].error!r}")


@suite.rule(fix="Let run_runner run the agent, and end each runner's children with it.")
async def children(subject: Subject) -> None:
    """A program that a timed-out agent started ends too."""
    async with _running(subject) as fixture:
        await fixture.enqueue(1, timeout=1, tries=1, hangs=True)
        await fixture.drain()
    (mark := subject.folder / "mark").touch()
    beats = mark.read_text()
    await asyncio.sleep(0.5)
    expect(mark.read_text() == beats, "the program is still running")


@suite.rule(fix="Build on agl.plugin.Fleet, which follows the queue's length.", optional=True)
async def scaling(subject: Subject) -> None:
    """Runners are added up to the bound while rollouts wait, and let go once none does."""
    async with _running(subject, bounds=(1, 2), concurrency=1, lease=2.0) as fixture:

        async def runners_of(ids: list[str]) -> set[str]:
            return {attempt.runner for id in ids for attempt in await fixture.store.attempts(id)}

        ids = await fixture.enqueue(4, waits=True)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(fixture.patience):
                while len(await runners_of(ids)) < 2:
                    await asyncio.sleep(0.05)
        (subject.folder / "mark").touch()
        await fixture.drain()
        expect_equal(len(await runners_of(ids)), 2, "the runners that took part")
        for _ in range(10):  # idle for twice the lease, with room for a slow machine
            await asyncio.sleep(6)
            probes = await fixture.enqueue(2, seconds=0.2)
            await fixture.drain()
            if len(await runners_of(probes) & await runners_of(ids)) < 2:
                return
        raise Broken("both runners were still there, long after the queue had emptied")


@suite.rule(fix="End every runner in `stop`, and let it be called twice.")
async def stopping(subject: Subject) -> None:
    """Once stopped, it claims nothing more."""
    async with _running(subject) as fixture:
        await fixture.enqueue(1)
        await fixture.drain()
    async with contextlib.AsyncExitStack() as stack:
        await fixture.store.open()
        stack.push_async_callback(fixture.store.close)
        await fixture.executor.stop()
        (id,) = await fixture.enqueue(1)
        await asyncio.sleep(1)
        expect(not await fixture.store.attempts(id), "a runner claimed a rollout after `stop`")
