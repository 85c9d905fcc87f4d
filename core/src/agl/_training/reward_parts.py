"""The `rewards` setting: a weighted sum of parts takes the place of the agent's own reward.

A rollout's notes keep each part under `rewards`, and the sum under `reward`.
"""

import asyncio
import dataclasses
import functools
import inspect
import logging
import random
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from agl._contracts.errors import UsageError
from agl._contracts.loading import load_function
from agl._contracts.outcomes import as_number
from agl._contracts.registry import load_plugin
from agl._contracts.reward import Reward, RewardPart, ScoringError
from agl._contracts.rollouts import AWAITING_REVIEW, Filter, Rollout
from agl._contracts.store import TrainerStore
from agl._contracts.trajectories import Trajectory
from agl._contracts.triplets import read_trajectory, to_trajectory
from agl._gateway.budget import Meter
from agl._gateway.helper_models import Metered, Models
from agl._training.options import CoreOptions

logger = logging.getLogger("agl")

_MOST_AWAITING = 500
_GROUPS_AT_ONCE = 16


def choose_rewards(parts: Sequence[RewardPart]) -> list[tuple[RewardPart, Reward]]:
    """All but the human part, which no code scores. Nothing loads yet."""
    chosen = []
    for part in (each for each in parts if each.use != "human"):
        found = load_function(part.use) if ":" in part.use else load_plugin("reward", part.use)
        build: Any = found if inspect.isclass(found) else load_plugin("reward", "rule")
        chosen.append((part, build(part)))
    if parts and all(reward.only_ranks for _, reward in chosen):
        raise UsageError(
            "rewards: validation cannot use a judge or people: add {use: agent} or a rule"
        )
    return chosen


class RewardParts:
    def __init__(
        self,
        options: CoreOptions,
        store: TrainerStore,
        run: str,
        scorers: list[tuple[RewardPart, Reward]],
    ) -> None:
        self._options = options
        self._store = store
        self._run = run
        self._human = next((part for part in options.rewards if part.use == "human"), None)
        self._scorers = scorers
        self._room = asyncio.Semaphore(_GROUPS_AT_ONCE)

    async def start(self, models: Models, meter: Meter) -> None:
        async def helper(part: RewardPart) -> Metered:
            return Metered(await models.get(part.model or "", part.engine, part.endpoint), meter)

        for part, reward in self._scorers:
            await reward.start(self._options.device, functools.partial(helper, part))

    async def apply(self, groups: list[list[Trajectory]]) -> list[list[Trajectory]]:
        return await asyncio.gather(*map(self._blended, groups)) if self._scorers else groups

    async def hold_for_review(self, group: list[Trajectory]) -> list[Trajectory]:
        """A group that people are to score trains later, once, with their scores in."""
        first = group[0].rollout
        draw = random.Random(f"{self._options.seed}/review/{first.step}/{first.group}")
        if not self._human or draw.random() >= self._human.share:
            return group
        if len(await self._awaiting()) + len(group) > _MOST_AWAITING:
            return group
        held = [each.rollout.id for each in group if each.rollout.reward is not None]
        await self._store.annotate({id: {"peers": held} for id in held})
        await self._store.account(dict.fromkeys(held, AWAITING_REVIEW))
        return [
            _with(each, reward=None, reason=AWAITING_REVIEW) if each.rollout.id in held else each
            for each in group
        ]

    async def reviewed(self) -> list[list[Trajectory]]:
        if not (human := self._human):
            return []
        groups: dict[tuple[str, ...], list[Rollout]] = defaultdict(list)
        for rollout in await self._awaiting():
            groups[tuple(rollout.notes["peers"])].append(rollout)
        ready = []
        for group in groups.values():
            if all("human_score" in rollout.notes for rollout in group):
                notes = {
                    r.id: self._sum(
                        r.notes.get("rewards", {}) | {human.name: r.notes["human_score"]}
                    )
                    for r in group
                }
                await self._store.annotate(notes)
                scored = await self._store.rollouts(list(notes))
                ready.append([await read_trajectory(self._store, rollout) for rollout in scored])
        return ready

    async def _awaiting(self) -> list[Rollout]:
        where = Filter(dropped=AWAITING_REVIEW)
        return await self._store.scan(self._run, where, limit=2 * _MOST_AWAITING)

    def _sum(self, parts: dict[str, float]) -> dict[str, Any]:
        weights = {part.name: part.weight for part in self._options.rewards}
        total = sum(weights.get(name, 0.0) * value for name, value in parts.items())
        return {"rewards": parts, "reward": total}

    async def _blended(self, group: list[Trajectory]) -> list[Trajectory]:
        if not (ended := [each for each in group if each.rollout.reward is not None]):
            return group
        values: dict[str, list[float]] = {}
        for part, scorer in self._scorers:
            if scorer.only_ranks and group[0].rollout.mode != "train":
                continue
            try:
                async with self._room:
                    values[part.name] = _checked(await scorer.score(ended), len(ended))
            except ScoringError as error:
                problem = f"the reward {part.name!r} failed: {error}"
                logger.warning("A group is left out, since %s", problem)
                notes = {each.rollout.id: {"reward_error": problem} for each in ended}
                await self._store.account(dict.fromkeys(notes, "reward_failed"))
                break
        else:
            notes = {
                each.rollout.id: self._sum({name: scores[i] for name, scores in values.items()})
                for i, each in enumerate(ended)
            }
        await self._store.annotate(notes)
        return [_with(each, notes=notes.get(each.rollout.id, {})) for each in group]


def _checked(scores: Sequence[Any], count: int) -> list[float]:
    for score in scores:
        if as_number(score) is None:
            raise ScoringError(f"it returned {score!r:.60}, which is no finite number")
    if len(scores) != count:
        raise ScoringError(f"it gave {len(scores)} scores for {count} rollouts")
    return list(map(float, scores))


def _with(trajectory: Trajectory, **changes: Any) -> Trajectory:
    rollout = dataclasses.replace(trajectory.rollout, **changes)
    return to_trajectory(rollout, trajectory.spans)
