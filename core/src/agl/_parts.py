"""The started machinery of one run, and how rollouts are put through it."""

import hashlib
import logging
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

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
    resources: dict[str, int] = field(default_factory=dict)
    """The version of each resource that new rollouts use."""

    async def roll_out(
        self,
        tasks: Mapping[int, Task],
        mode: Mode,
        step: int,
        repeats: int,
        temperature: float | None,
        resources: Mapping[str, int] | None = None,
    ) -> list[list[Trajectory]]:
        """`tasks` are by group number. Returns one group for each."""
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
                max_attempts=options.attempts,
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
        read = await self.read(ended)
        groups = [read[start : start + repeats] for start in range(0, len(read), repeats)]
        return groups if self.recorder.failure else await self.blend.apply(groups)

    async def read(self, rollouts: Sequence[Rollout]) -> list[Trajectory]:
        return [await read_trajectory(self.store, rollout) for rollout in rollouts]

    async def publish(self, resource: Resource) -> None:
        await self.store.put_resource(self.folder.id, resource)
        self.resources[resource.name] = resource.version


def _seed(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:6])
