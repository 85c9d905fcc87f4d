"""The started machinery of one run, and how rollouts are put through it."""

import hashlib
import itertools
import logging
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from agl._blend.blending import Blend
from agl._folder import RunFolder
from agl._gateway.recorder import Recorder
from agl._interfaces import Engine, Store
from agl._models import Models
from agl._options import CoreOptions
from agl._progress import Progress
from agl._scores import commonest_failure
from agl._triplets import read_trajectory
from agl._types import Mode, Resource, Rollout, Sampling, Task, Trajectory
from agl._waiting import Waiter

logger = logging.getLogger("agl")
T = TypeVar("T")


@dataclass(frozen=True)
class Parts:
    options: CoreOptions
    folder: RunFolder
    store: Store
    engine: Engine
    recorder: Recorder
    progress: Progress
    waiter: Waiter
    models: Models
    blend: Blend
    max_attempts: int
    resources: dict[str, int] = field(default_factory=dict)
    """The version of each resource that new rollouts use."""

    warned: set[str] = field(default_factory=set)

    async def roll_out(
        self,
        tasks: Mapping[int, Task],
        step: int,
        repeats: int,
        temperature: float | None,
        resources: Mapping[str, int] | None = None,
    ) -> list[list[Trajectory]]:
        """Training rollouts. `tasks` are by group number. Returns one group for each."""
        ended = await self._run(tasks, "train", step, repeats, temperature, resources)
        return await self._read(_batched(ended, repeats))

    async def measure(
        self, tasks: Sequence[Task], mode: Mode, step: int, keep: Callable[[Trajectory], T]
    ) -> list[T]:
        """Run each task once. Only what `keep` takes from a trajectory stays in memory."""
        numbered, kept = dict(enumerate(tasks)), []
        ended = await self._run(numbered, mode, step, 1, self.options.val_temperature, None)
        # A part of `rewards` may wait for a model, so a few are scored at once.
        for batch in _batched(ended, 8 if self.options.rewards else 1):
            read = [each for (each,) in await self._read(_batched(batch, 1))]
            rollouts = [each.rollout for each in read]
            # So that a score can be worked out again without the spans.
            if notes := {r.id: {"emitted": r.emitted} for r in rollouts if r.emitted}:
                await self.store.annotate(notes)
            kept += map(keep, read)
        return kept

    async def publish(self, resource: Resource) -> None:
        await self.store.put_resource(self.folder.id, resource)
        self.resources[resource.name] = resource.version

    def warn_once(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            logger.warning("%s", message)

    async def _run(
        self,
        tasks: Mapping[int, Task],
        mode: Mode,
        step: int,
        repeats: int,
        temperature: float | None,
        resources: Mapping[str, int] | None,
    ) -> list[Rollout]:
        options, run = self.options, self.folder.id
        # Validation draws the same random numbers each time, so that its scores pair up.
        stream = f"{options.seed}/{'held-out' if mode == 'val' else step}"
        rollouts = [
            Rollout(
                id=secrets.token_hex(12),
                run=run,
                task=task,
                mode=mode,
                step=step,
                group=group,
                sampling=Sampling(temperature, _seed(f"{stream}/{group}/{repeat}")),
                resources={**self.resources, **(resources or {})},
                timeout=options.timeout,
                max_attempts=self.max_attempts,
            )
            for group, task in tasks.items()
            for repeat in range(repeats)
        ]
        ids = [rollout.id for rollout in rollouts]
        await self.store.enqueue(rollouts)
        try:
            ended = await self.waiter.wait(
                ids, lambda left: self.progress.rollouts(mode, max(len(ids) - left, 0), len(ids))
            )
        finally:
            self.recorder.forget(ids)
        if failed := sum(bool(rollout.reason) for rollout in ended):
            logger.warning(
                "%d of %d rollouts failed. %s", failed, len(ended), commonest_failure(ended)
            )
        return ended

    async def _read(self, rollouts: Sequence[Sequence[Rollout]]) -> list[list[Trajectory]]:
        groups = [[await read_trajectory(self.store, each) for each in group] for group in rollouts]
        for trajectory in itertools.chain(*groups):
            for span in trajectory.spans:
                if span.kind == "warning":
                    self.warn_once(span.name)
            callers = {call.agent or "(unnamed)" for call in trajectory.calls}
            if callers and any(name and value for name, value in trajectory.unplaced.items()):
                self.warn_once(
                    "emit_reward names an agent that made no call, so that reward goes to the "
                    f"whole rollout. The agents that called: {', '.join(sorted(callers))}."
                )
        return groups if self.recorder.failure else await self.blend.apply(groups)


def _batched(rollouts: list[Rollout], size: int) -> list[list[Rollout]]:
    return [rollouts[start : start + size] for start in range(0, len(rollouts), size)]


def _seed(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:6])
