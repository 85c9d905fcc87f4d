"""The `rewards` setting: a weighted sum of parts takes the place of the agent's own reward."""

import asyncio
import dataclasses
import functools
import inspect
import logging
import random
import traceback
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from agl._contracts.earnings import Earnings, Fault
from agl._contracts.errors import UsageError, describe
from agl._contracts.loading import load_function
from agl._contracts.masking import masked_text
from agl._contracts.outcomes import as_number
from agl._contracts.registry import load_plugin
from agl._contracts.reward import Reward, RewardPart, ScoringError
from agl._contracts.rollouts import AWAITING_REVIEW, Filter, Rollout
from agl._contracts.store import TrainerStore
from agl._contracts.trajectories import Trajectory
from agl._contracts.triplets import read_trajectory, to_trajectory
from agl._gateway.budget import Meter
from agl._gateway.helper_models import HelperModels, MeteredEngine
from agl._runner.transient import back_off, is_transient
from agl._training.options import CoreOptions

logger = logging.getLogger("agl")

_MOST_AWAITING = 500
_GROUPS_AT_ONCE = 16


def choose_rewards(options: CoreOptions) -> list[tuple[RewardPart, Reward]]:
    """Builds the scorer of each part except `human`. No model loads yet."""
    parts, chosen = options.rewards, []
    for part in (each for each in parts if each.use != "human"):
        found = load_function(part.use) if ":" in part.use else load_plugin("reward", part.use)
        build: Any = found if inspect.isclass(found) else load_plugin("reward", "rule")
        chosen.append((part, build(part)))
    if parts and not options.judge and all(reward.only_ranks for _, reward in chosen):
        raise UsageError(
            "rewards: validation cannot use a judge or people: add {use: agent} or a rule. For a "
            "judge alone, pass --judge and --judge-model"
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
        self._slots = asyncio.Semaphore(_GROUPS_AT_ONCE)

    async def start(self, models: HelperModels, meter: Meter) -> None:
        async def helper(part: RewardPart) -> MeteredEngine:
            engine = await models.get(part.model or "", part.engine, part.endpoint)
            return MeteredEngine(engine, meter)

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
        # The policy's failures are held too: their floor depends on the rest of the group.
        held = [
            each.rollout.id for each in group if each.rollout.earnings.fault in (None, "policy")
        ]
        if all(each.rollout.reward is None for each in group):
            return group
        await self._store.annotate({id: {"peers": held} for id in held})
        await self._store.account(dict.fromkeys(held, AWAITING_REVIEW))
        return [_held(each) if each.rollout.id in held else each for each in group]

    async def reviewed(self) -> list[list[Trajectory]]:
        if not (human := self._human):
            return []
        groups: dict[tuple[str, ...], list[Rollout]] = defaultdict(list)
        for rollout in await self._awaiting():
            groups[tuple(rollout.notes["peers"])].append(rollout)
        ready = []
        for group in groups.values():
            if all(each.earnings.human_scores or each.earnings.fault for each in group):
                read = [await read_trajectory(self._store, rollout) for rollout in group]
                earned = [each.rollout.earnings for each in read]
                scored = [
                    e if e.fault else self._scored(e, e.human_scores[-1], human) for e in earned
                ]
                ready.append(await self._stored(read, scored))
        return ready

    async def _awaiting(self) -> list[Rollout]:
        where = Filter(dropped=AWAITING_REVIEW)
        return await self._store.scan(self._run, where, limit=2 * _MOST_AWAITING)

    def _sum(self, earned: Earnings, parts: dict[str, float]) -> Earnings:
        weights = {"judge": 1.0} | {part.name: part.weight for part in self._options.rewards}
        total = sum(weights.get(name, 0.0) * value for name, value in parts.items())
        return dataclasses.replace(earned, parts=parts, weighted_parts=total)

    async def _blended(self, group: list[Trajectory]) -> list[Trajectory]:
        if not (ended := [each for each in group if each.rollout.reward is not None]):
            return group
        earned = [each.rollout.earnings for each in ended]
        for part, scorer in self._scorers:
            if scorer.only_ranks and group[0].rollout.mode != "train":
                continue
            try:
                async with self._slots:
                    scores = await self._score(scorer, ended)
                if len(scores) != len(ended):
                    raise ScoringError(f"it gave {len(scores)} scores for {len(ended)} rollouts")
            except ScoringError as error:
                logger.warning("A group is left out: the reward %r failed: %s", part.name, error)
                earned = [part_failed(each, "reward", part, str(error)) for each in earned]
                break
            earned = [self._scored(*pair, part) for pair in zip(earned, scores, strict=True)]
        scored = {each.rollout.id: each for each in await self._stored(ended, earned)}
        failed = [id for id, each in scored.items() if each.rollout.reason]
        await self._store.account(dict.fromkeys(failed, "reward_failed"))
        return [scored.get(each.rollout.id, each) for each in group]

    async def _score(self, scorer: Reward, group: list[Trajectory]) -> Sequence[float | Exception]:
        """Scores the group, and scores again any rollout that met a transient failure."""
        scores = list(await scorer.score(group))
        for tries in range(1, self._options.tries[1] if len(scores) == len(group) else 0):
            again = [
                i for i, s in enumerate(scores) if isinstance(s, Exception) and is_transient(s)
            ]
            if not again:
                break
            await back_off(tries)
            for index, score in zip(
                again, await scorer.score([group[i] for i in again]), strict=False
            ):
                scores[index] = score
        return scores

    def _scored(self, earned: Earnings, score: Any, part: RewardPart) -> Earnings:
        if earned.fault:
            return earned
        if isinstance(score, Exception):
            fault = "world" if is_transient(score) else "policy"
            where = "".join(traceback.format_exception(score))
            return part_failed(earned, fault, part, f"{describe(score)}\n{where}")
        if (number := as_number(score)) is None:
            return part_failed(
                earned, "reward", part, f"it returned {score!r:.60}, which is no number"
            )
        return self._sum(earned, earned.parts | {part.name: number})

    async def _stored(self, group: list[Trajectory], earned: list[Earnings]) -> list[Trajectory]:
        pairs = list(zip(group, earned, strict=True))
        await self._store.put_earnings({each.rollout.id: new for each, new in pairs})
        return [with_changes(each, stored_earnings=new) for each, new in pairs]


def part_failed(earned: Earnings, fault: Fault, part: RewardPart, cause: str) -> Earnings:
    error = masked_text(f"the reward {part.name!r} failed: {cause}")
    return dataclasses.replace(earned, fault=fault, reason="reward_failed", parts_error=error)


def _held(trajectory: Trajectory) -> Trajectory:
    """Until people have scored it, it has no return."""
    waiting = Earnings(fault="world", reason=AWAITING_REVIEW)
    return with_changes(trajectory, reward=None, reason=AWAITING_REVIEW, stored_earnings=waiting)


def with_changes(trajectory: Trajectory, **changes: Any) -> Trajectory:
    rollout = dataclasses.replace(trajectory.rollout, **changes)
    return to_trajectory(rollout, trajectory.spans)
