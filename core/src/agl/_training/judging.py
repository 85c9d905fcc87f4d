"""The setting `judge`: chooses which rollouts are compared, and makes the verdicts their scores."""

import asyncio
import dataclasses
import logging
from collections.abc import Mapping, Sequence
from statistics import fmean

from agl._contracts.earnings import Earnings
from agl._contracts.lessons import text_of
from agl._contracts.registry import load_plugin
from agl._contracts.reward import Reward, RewardPart, ScoringError
from agl._contracts.rollouts import REPLY_LENGTH, VERDICTS
from agl._contracts.store import TrainerStore
from agl._contracts.trajectories import Trajectory
from agl._contracts.triplets import read_trajectory
from agl._gateway.budget import Meter
from agl._gateway.helper_models import HelperModels, MeteredEngine
from agl._training.options import CoreOptions
from agl._training.reward_parts import part_failed, with_changes

logger = logging.getLogger("agl")

_TIE = 0.5
_PAIRS_AT_ONCE = 16


class Judging:
    """A rollout that failed gets no score, and so counts as the lowest: a loss."""

    def __init__(self, options: CoreOptions, store: TrainerStore) -> None:
        self._part = RewardPart(
            use="preference", name="judge", model=options.judge_model, rubric=options.judge or ""
        )
        self._options, self._store = options, store
        self._judge: Reward = load_plugin("reward", self._part.use)(self._part)
        self._slots = asyncio.Semaphore(_PAIRS_AT_ONCE)

    async def start(self, models: HelperModels, meter: Meter) -> None:
        """The judge gets an engine of its own, even if it is the model that the run began with."""
        options = self._options

        async def helper() -> MeteredEngine:
            where = options.judge_engine, options.judge_endpoint
            return MeteredEngine(await models.get(options.judge_model or "", *where), meter)

        await self._judge.start(options.device, helper)

    async def apply(
        self, groups: list[list[Trajectory]], against: Mapping[int, str] | None
    ) -> list[list[Trajectory]]:
        """`against` has a rollout's id for each group number. With None, groups play themselves."""
        if against is None:
            return await asyncio.gather(*map(self._among, groups))
        return await asyncio.gather(
            *(self._against(group, against.get(group[0].rollout.group)) for group in groups)
        )

    async def _among(self, group: list[Trajectory]) -> list[Trajectory]:
        """Each meets its two neighbours in a ring, so the cost grows only as the group does."""
        ended = [each for each in group if each.rollout.reward is not None]
        ring = list(zip(ended, [*ended[1:], *ended[:1]], strict=True))
        return await self._scored(group, ring if len(ring) > 2 else ring[1:], is_final=False)

    async def _against(self, group: list[Trajectory], id: str | None) -> list[Trajectory]:
        """A reference scores 0.5, or 0 if it failed. So a win always gains 0.5 on it.

        With no reference, or one that failed, a rollout scores 0.5 for having finished.
        """
        pairs = []
        for other in await self._store.rollouts([id]) if id else ():
            if other.reward is not None:
                reference = await read_trajectory(self._store, other)
                pairs = [(reference, each) for each in group if each.rollout.reward is not None]
        return await self._scored(group, pairs, is_final=True)

    async def _scored(
        self,
        group: list[Trajectory],
        pairs: Sequence[tuple[Trajectory, Trajectory]],
        *,
        is_final: bool,
    ) -> list[Trajectory]:
        """If `is_final`, the verdict is the whole return: emitted rewards are not added to it."""
        ended = {each.rollout.id: each for each in group if each.rollout.reward is not None}
        verdicts: dict[str, dict[str, float]] = {id: {} for id in ended}
        earned: dict[str, Earnings] = {id: each.rollout.earnings for id, each in ended.items()}
        try:
            scores = await asyncio.gather(*map(self._verdict, pairs))
        except ScoringError as error:
            logger.warning("A task is left out: the judge failed: %s", error)
            earned = {
                id: part_failed(e, "reward", self._part, str(error)) for id, e in earned.items()
            }
            await self._store.account(dict.fromkeys(ended, "reward_failed"))
        else:
            for (first, second), score in zip(pairs, scores, strict=True):
                verdicts[second.rollout.id][first.rollout.id] = score
                verdicts.get(first.rollout.id, {})[second.rollout.id] = 1 - score
            emitted = {"step_rewards": [], "agent_rewards": {}} if is_final else {}
            for id, own in verdicts.items():
                score = fmean(own.values() or [_TIE])
                parts = {self._part.name: score}
                earned[id] = dataclasses.replace(
                    earned[id], parts=parts, weighted_parts=score, **emitted
                )
        notes = {id: {VERDICTS: verdicts[id], REPLY_LENGTH: _length(ended[id])} for id in ended}
        await self._store.put_earnings(earned)
        await self._store.annotate(notes)
        for id, each in ended.items():
            own_notes = each.rollout.notes | notes[id]
            ended[id] = with_changes(each, stored_earnings=earned[id], notes=own_notes)
        return [ended.get(each.rollout.id, each) for each in group]

    async def _verdict(self, pair: tuple[Trajectory, Trajectory]) -> float:
        """The second's score."""
        async with self._slots:
            if isinstance(score := (await self._judge.score(pair))[1], Exception):
                raise ScoringError(str(score))
            return score


def _length(trajectory: Trajectory) -> int:
    return sum(len(text_of(call.model_call["choices"][0]["message"])) for call in trajectory.calls)
