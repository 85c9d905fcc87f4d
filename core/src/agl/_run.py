"""What an algorithm works with: ask for rollouts, read their triplets, report and publish."""

import asyncio
import hashlib
import logging
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from agl._errors import AGLError, UsageError
from agl._folder import RunFolder
from agl._gateway.recorder import Recorder
from agl._interfaces import Engine, Store
from agl._options import CoreOptions
from agl._progress import Progress
from agl._scores import commonest_failure, score
from agl._triplets import read_trajectory
from agl._types import Mode, Resource, Rollout, Sampling, Task, Trajectory, Triplet

logger = logging.getLogger("agl")

_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Parts:
    """The started machinery of one run."""

    options: CoreOptions
    folder: RunFolder
    store: Store
    engine: Engine
    recorder: Recorder
    progress: Progress
    resources: dict[str, int] = field(default_factory=dict)
    """The version of each resource that new rollouts use."""

    async def roll_out(
        self, tasks: Sequence[Task], mode: Mode, step: int, repeats: int, temperature: float | None
    ) -> list[Rollout]:
        options, run = self.options, self.folder.id
        # Validation draws the same random numbers each time, so that its scores pair up.
        stream = f"{options.seed}/{step if mode == 'train' else 'held-out'}"
        rollouts = [
            Rollout(
                id=secrets.token_hex(12),
                run=run,
                task=task,
                mode=mode,
                step=step,
                group=group,
                sampling=Sampling(temperature, _seed(f"{stream}/{group}/{repeat}")),
                resources=dict(self.resources),
                timeout=options.timeout,
                max_attempts=options.attempts,
            )
            for group, task in enumerate(tasks)
            for repeat in range(repeats)
        ]
        await self.store.enqueue(rollouts)
        ended = await self._wait([rollout.id for rollout in rollouts], mode)
        self.recorder.forget_attempts()
        if failed := sum(bool(rollout.reason) for rollout in ended):
            logger.warning(
                "%d of %d rollouts failed. %s", failed, len(ended), commonest_failure(ended)
            )
        return ended

    async def _wait(self, ids: list[str], mode: Mode) -> list[Rollout]:
        run = self.folder.id
        while not self.recorder.failure:
            if waiting := await self.store.unfinished(run):
                self.progress.rollouts(mode, len(ids) - waiting, len(ids))
            else:
                # A count is no snapshot in every store: it can miss a rollout that is requeued.
                rollouts = await self.store.rollouts(ids)
                if all(rollout.status not in ("queued", "running") for rollout in rollouts):
                    return rollouts
            await asyncio.sleep(_POLL_SECONDS)
            await self.store.expire(run)
        await self.store.rewind(run, None)
        return await self.store.rollouts(ids)

    async def publish(self, resource: Resource) -> None:
        await self.store.put_resource(self.folder.id, resource)
        self.resources[resource.name] = resource.version


def _seed(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:6])


class Run:
    """One training run, as its algorithm sees it. Steps count from 1; step 0 is before training."""

    def __init__(self, parts: Parts, train_tasks: list[Task], val_tasks: list[Task]) -> None:
        self.train_tasks = train_tasks
        self.val_tasks = val_tasks
        self.engine = parts.engine
        self.model = parts.options.model
        self.steps = parts.options.steps
        self.seed = parts.options.seed
        self.checkpoints = parts.folder.checkpoints
        self._parts = parts
        self._pattern = parts.options.agent_match
        self._agents_seen: set[str | None] = set()

    async def collect(
        self, step: int, tasks: Sequence[Task], group_size: int, temperature: float | None
    ) -> list[list[Trajectory]]:
        """Run each task `group_size` times, and return one group for each."""
        rollouts = await self._roll_out(tasks, "train", step, group_size, temperature)
        trajectories = await self._read(rollouts)
        if self._agents_seen and not any(map(self._matches, self._agents_seen)):
            names = ", ".join(sorted(name or "(unnamed)" for name in self._agents_seen))
            raise UsageError(
                f"--agent-match {self._pattern!r} matches no call; names seen: {names}"
            )
        return [trajectories[i : i + group_size] for i in range(0, len(trajectories), group_size)]

    async def validate(self, step: int) -> dict[str, float]:
        """Run the validation tasks once, and return the metrics to report."""
        temperature = self._parts.options.val_temperature
        rollouts = await self._roll_out(self.val_tasks, "val", step, 1, temperature)
        result = score(rollouts)
        if result.mean_reward is None:
            raise AGLError(f"every validation rollout failed. {commonest_failure(rollouts)}")
        if not any(map(self._matches, self._agents_seen)):
            await self._read(rollouts)
        return {"val_reward": result.mean_reward, "val_failed": result.failed}

    def selects(self, triplet: Triplet) -> bool:
        """Whether `--agent-match` lets this call be trained on."""
        return self._matches(triplet.agent)

    async def account(self, verdicts: Mapping[str, str | None]) -> None:
        """Record for each rollout id why it was left out, or None if it was trained on."""
        await self._parts.store.account(verdicts)

    async def report(self, step: int, metrics: Mapping[str, float]) -> None:
        """Store and show a step's metrics. Call it once, before the step's checkpoint."""
        await self._parts.store.put_metrics(self._parts.folder.id, step, metrics)
        self._parts.progress.step_done(step, metrics)

    async def publish(self, resource: Resource) -> None:
        """Make this the version that new rollouts use."""
        await self._parts.publish(resource)

    async def _roll_out(
        self, tasks: Sequence[Task], mode: Mode, step: int, repeats: int, temperature: float | None
    ) -> list[Rollout]:
        rollouts = await self._parts.roll_out(tasks, mode, step, repeats, temperature)
        if self._parts.recorder.failure:
            raise self._parts.recorder.failure
        return rollouts

    async def _read(self, rollouts: Sequence[Rollout]) -> list[Trajectory]:
        trajectories = [await read_trajectory(self._parts.store, rollout) for rollout in rollouts]
        self._agents_seen |= {t.agent for each in trajectories for t in each.triplets}
        return trajectories

    def _matches(self, agent: str | None) -> bool:
        return not self._pattern or (agent is not None and bool(re.search(self._pattern, agent)))
