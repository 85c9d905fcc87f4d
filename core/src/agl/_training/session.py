"""A run with its model loaded: puts rollouts through the store, and reads them back."""

import hashlib
import itertools
import json
import logging
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from agl._contracts.chat import SIMULATED_USER
from agl._contracts.engine import Engine
from agl._contracts.errors import UsageError
from agl._contracts.images import store_images
from agl._contracts.rollouts import ABOUT, Mode, Resource, Rollout, Sampling, Task
from agl._contracts.store import Store
from agl._contracts.trajectories import Trajectory
from agl._contracts.triplets import read_trajectory
from agl._gateway.demonstrations import Demonstration
from agl._gateway.helper_models import HelperModels
from agl._gateway.recorder import Recorder
from agl._reports.scores import commonest_failure
from agl._storage.run_folder import RunFolder
from agl._storage.waiting import Waiter
from agl._training.judging import Judging
from agl._training.options import CoreOptions
from agl._training.progress import Progress
from agl._training.reward_parts import RewardParts

logger = logging.getLogger("agl")
T = TypeVar("T")


@dataclass(frozen=True)
class Session:
    options: CoreOptions
    folder: RunFolder
    store: Store
    engine: Engine
    recorder: Recorder
    progress: Progress
    waiter: Waiter
    models: HelperModels
    rewards: RewardParts
    max_attempts: int
    judging: Judging | None
    resources: dict[str, int] = field(default_factory=dict)
    """The version of each resource that new rollouts use."""

    warned: set[str] = field(default_factory=set)

    async def roll_out(
        self,
        tasks: Mapping[int, Task],
        step: int,
        repeats: range,
        temperature: float | None,
        resources: Mapping[str, int] | None = None,
        given: Mapping[int, Demonstration] | None = None,
        against: Mapping[int, str] | None = None,
    ) -> list[list[Trajectory]]:
        """Training rollouts. `tasks` and `given` are by group number. Returns a group for each."""
        ended = await self._run(tasks, "train", step, repeats, temperature, resources, given)
        groups = await self._read(_batched(ended, len(repeats)), against)
        if self.recorder.failure:
            raise self.recorder.failure
        return groups

    async def measure(
        self,
        tasks: Mapping[int, Task],
        mode: Mode,
        step: int,
        keep: Callable[[Trajectory], T],
        against: Sequence[Rollout] = (),
    ) -> list[T]:
        """Runs each task once, by its row. Of each trajectory, only what `keep` takes stays.

        A judge compares each with the rollout of the same row in `against`.
        """
        kept: list[T] = []
        others = {each.group: each.id for each in against}
        ended = await self._run(tasks, mode, step, range(1), self.options.val_temperature)
        # A part of `rewards` may wait for a model, so a few are scored at once.
        for batch in _batched(ended, 8 if self.options.rewards or self.judging else 1):
            kept += (keep(each) for (each,) in await self._read(_batched(batch, 1), others))
        return kept

    async def publish(self, resource: Resource) -> None:
        await self.store.put_resource(self.folder.id, resource)
        self.resources[resource.name] = resource.version

    async def describe(self, settings: Mapping[str, Any], inputs: Mapping[str, Any]) -> None:
        """Store the run's name, settings and inputs, for a dashboard that has no folder to read."""
        name = self.folder.path.resolve().name
        about = {"format": 1, "name": name, "settings": settings, "inputs": inputs}
        await self.store.put_resource(self.folder.id, Resource(ABOUT, "setting", json.dumps(about)))

    def warn_once(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            logger.warning("%s", message)

    async def _run(
        self,
        tasks: Mapping[int, Task],
        mode: Mode,
        step: int,
        repeats: range,
        temperature: float | None,
        resources: Mapping[str, int] | None = None,
        given: Mapping[int, Demonstration] | None = None,
    ) -> list[Rollout]:
        options, run = self.options, self.folder.id
        # Every validation uses the same seeds, so that its scores can be paired. Evaluations do
        # too, with one set of seeds for the model (even steps) and one for the baseline (odd).
        draws = {"train": step, "val": "held-out", "eval": step % 2}[mode]
        stream = f"{options.seed}/{draws}"
        tasks = {group: await store_images(self.store, task) for group, task in tasks.items()}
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
            for repeat in repeats
        ]
        ids = [rollout.id for rollout in rollouts]
        if given:
            self.recorder.demonstrations |= {each.id: given[each.group] for each in rollouts}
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

    async def _read(
        self, rollouts: Sequence[Sequence[Rollout]], against: Mapping[int, str] | None
    ) -> list[list[Trajectory]]:
        groups = [[await read_trajectory(self.store, each) for each in group] for group in rollouts]
        for trajectory in itertools.chain(*groups):
            for span in trajectory.spans:
                if span.kind == "warning":
                    self.warn_once(span.name)
                elif span.kind == "fatal":
                    raise UsageError(span.error or span.name)
            callers = {call.agent or "(unnamed)" for call in trajectory.calls}
            if SIMULATED_USER in callers:  # the name came from a span, after the policy answered
                raise UsageError(
                    "the policy answered for the simulated user, since its client did not say who "
                    f"was calling: send the header AGL-Agent: {SIMULATED_USER}"
                )
            if callers and any(name and value for name, value in trajectory.unplaced.items()):
                self.warn_once(
                    "emit_reward names an agent that made no call, so that reward goes to the "
                    f"whole rollout. The agents that called: {', '.join(sorted(callers))}."
                )
        if self.judging and not self.recorder.failure:
            return await self.judging.apply(groups, against)
        return groups if self.recorder.failure else await self.rewards.apply(groups)


def _batched(rollouts: list[Rollout], size: int) -> list[list[Rollout]]:
    return [rollouts[start : start + size] for start in range(0, len(rollouts), size)]


def _seed(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:6])
