"""Which rollouts of a group can be learnt from, and what each earned."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pydantic import Field

from agl._contracts.options import ReturnOptions
from agl._contracts.returns import add_up, below_all, kept, outcomes
from agl._contracts.trajectories import Trajectory, Triplet

Selects = Callable[[Triplet], bool]


class GroupOptions(ReturnOptions):
    """The settings of any algorithm that learns from groups of rollouts."""

    tasks_per_step: int = Field(default=8, ge=1, description="Tasks in one training step.")
    group_size: int = Field(default=8, ge=1, description="Rollouts of each task.")
    temperature: float = Field(default=1.0, gt=0, description="Of the training rollouts.")
    val_every: int = Field(
        default=20, ge=1, description="Steps between validations. One also runs first and last."
    )
    save_every: int = Field(
        default=1, ge=1, description="Steps between checkpoints. Each validation saves too."
    )
    max_idle_steps: int = Field(
        default=10,
        ge=1,
        description="Stop after this many steps in a row with nothing to learn from.",
    )


@dataclass(frozen=True)
class Scored:
    """A rollout that can be trained on."""

    id: str
    reward: float
    calls: list[Triplet]
    step_rewards: list[float]
    """One for each call. An agent's reward stands at the last of its calls."""
    finished: bool = True
    """False if it failed, and `reward` is a stand-in."""

    @property
    def total(self) -> float:
        """Its return."""
        return add_up(self.reward, self.step_rewards)


def sift(
    group: Sequence[Trajectory], selects: Selects, options: GroupOptions
) -> tuple[list[Scored], dict[str, str | None]]:
    """The rollouts that can be trained on, and for each of the others the reason why not."""
    scored = _score(group, selects, selects, options)
    usable = {each.id for each in scored}
    return scored, {t.rollout.id: _why_not(t) for t in group if t.rollout.id not in usable}


def sides(
    group: Sequence[Trajectory], selects: Selects, options: GroupOptions
) -> list[list[Scored]]:
    """The usable rollouts, once for each policy and for each agent with rewards of its own.

    Each list holds one side's calls and returns, to be compared among themselves. Else one
    player's gain and the other's loss would cancel.
    """
    calls = [call for each in group for call in each.triplets if selects(call)]
    rewarded = {call.agent for call in calls if call.agent_reward}

    def side_of(call: Triplet) -> tuple[str | None, str | None]:
        return call.policy, call.agent if call.agent in rewarded else None

    def members(side: tuple[str | None, str | None]) -> list[Scored]:
        return _score(
            group,
            lambda call: selects(call) and side_of(call) == side,
            lambda call: selects(call) and call.policy == side[0],
            options,
        )

    return list(filter(None, map(members, dict.fromkeys(map(side_of, calls)))))


def _score(
    group: Sequence[Trajectory], owns: Selects, shares: Selects, options: GroupOptions
) -> list[Scored]:
    parts = [_emitted(each, owns, shares) for each in group]
    rollouts = [each.rollout for each in group]
    found = outcomes(rollouts, [part.total for part in parts], options, below_all)
    return [
        dataclasses.replace(part, reward=add_up(outcome, [part.reward]))
        for each, part, outcome in zip(group, parts, found, strict=True)
        if outcome is not None and part.calls and not each.token_errors
    ]


def _emitted(trajectory: Trajectory, owns: Selects, shares: Selects) -> Scored:
    """All but the outcome. The step rewards of calls that it only `shares` go with no call."""
    rollout, calls = trajectory.rollout, list(filter(shares, trajectory.triplets))
    # A call with several choices has a triplet for each.
    last_choices = {call.call_id or index: index for index, call in enumerate(calls)}.values()
    steps = {i: kept(calls[i].step_reward - calls[i].agent_reward, rollout) for i in last_choices}
    own = {index: steps.pop(index, 0.0) for index, call in enumerate(calls) if owns(call)}
    for index in {calls[index].agent: index for index in own}.values():
        own[index] += kept(calls[index].agent_reward, rollout)
    unplaced = (kept(reward, rollout) for reward in trajectory.unplaced.values())
    rest, finished = add_up(0.0, [*unplaced, *steps.values()]), rollout.reward is not None
    return Scored(rollout.id, rest, [calls[i] for i in own], list(own.values()), finished)


def _why_not(trajectory: Trajectory) -> str:
    rollout = trajectory.rollout
    if rollout.reward is None:
        return rollout.reason or rollout.status
    if trajectory.token_errors:
        return "no_token_ids"
    return "no_matching_calls" if trajectory.triplets else "no_calls"
