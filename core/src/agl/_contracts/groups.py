"""Which rollouts of a group can be learnt from, and what each earned."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pydantic import Field

from agl._contracts.options import ReturnOptions
from agl._contracts.returns import add_up, are_equal, earned_return, group_floor, rank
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
    """One for each call. An agent's reward stands at its latest call before it."""
    finished: bool = True
    """False if it failed. Then `reward` is all that it counts as."""

    @property
    def total(self) -> float:
        """Its return."""
        return add_up(self.reward, self.step_rewards)


def sift(
    group: Sequence[Trajectory], selects: Selects, options: ReturnOptions
) -> tuple[list[Scored], dict[str, str | None]]:
    """The rollouts that can be trained on, and for each of the others the reason why not."""
    scored = _score(group, selects, lambda call: True, options)
    usable = {each.id for each in scored}
    return scored, {t.rollout.id: _why_not(t) for t in group if t.rollout.id not in usable}


def sides(
    group: Sequence[Trajectory], selects: Selects, options: ReturnOptions
) -> list[list[Scored]]:
    """The usable rollouts, once for each policy and for each agent with rewards of its own.

    Each list holds one side's calls and returns, to be compared among themselves. Else one
    player's gain and the other's loss would cancel.
    """
    calls = [call for each in group for call in each.triplets if selects(call)]
    rewarded = {call.agent for call in calls if call.agent_reward or call.agent_step_reward}

    def side_of(call: Triplet) -> tuple[str | None, str | None]:
        return call.policy, call.agent if call.agent in rewarded else None

    def members(side: tuple[str | None, str | None]) -> list[Scored]:
        return _score(
            group,
            lambda call: selects(call) and side_of(call) == side,
            lambda call: call.policy == side[0] or not selects(call),
            options,
        )

    return list(filter(None, map(members, dict.fromkeys(map(side_of, calls)))))


def why_incomparable(rollouts: Sequence[Scored]) -> str | None:
    """Why these teach a method that compares them nothing. None if they do teach it."""
    if len(rollouts) < 2:
        return "group_too_small"
    return "equal_rewards" if are_equal([each.total for each in rollouts]) else None


def is_flat(group: Sequence[Trajectory], selects: Selects, options: ReturnOptions) -> bool:
    """Whether its rollouts could be compared, and none did better than another.

    So it is with equal rewards, and when the policy failed in every one.
    """
    ended = [each.rollout.earnings for each in group if each.rollout.has_ended]
    if len(ranked := [each for each in ended if each.fault in (None, "policy")]) < 2:
        return False
    if found := sides(group, selects, options):
        return all(map(why_incomparable, found))
    floor = group_floor(list(map(earned_return, ranked)))  # it has no tokens, or none finished
    values = [value for each in ranked if (value := rank(each, options, floor)) is not None]
    return not values or are_equal(values)


def _score(
    group: Sequence[Trajectory], owns: Selects, shares: Selects, options: ReturnOptions
) -> list[Scored]:
    placed = [_placed(each, owns, shares) for each in group]
    earned = [
        dataclasses.replace(each.rollout.earnings, step_rewards=[*steps, *rest], agent_rewards={})
        for each, (_, steps, rest) in zip(group, placed, strict=True)
    ]
    floor, scored = group_floor(list(map(earned_return, earned))), []
    for each, (calls, steps, _), own in zip(group, placed, earned, strict=True):
        total = rank(own, options, floor)
        if total is not None and calls and not each.token_errors:
            steps = [0.0] * len(calls) if own.fault else steps
            outcome = add_up(total, (-step for step in steps))
            scored.append(Scored(each.rollout.id, outcome, calls, steps, not own.fault))
    return scored


def _placed(
    trajectory: Trajectory, owns: Selects, shares: Selects
) -> tuple[list[Triplet], list[float], list[float]]:
    """Its own calls, the step reward of each, and the emitted rewards that go with none of them."""
    calls = list(filter(shares, trajectory.triplets))
    # A call with several choices has a triplet for each.
    last_choices = {call.call_id or index: index for index, call in enumerate(calls)}.values()
    steps = {i: calls[i].step_reward - calls[i].agent_reward for i in last_choices}
    own = {index: steps.pop(index, 0.0) for index, call in enumerate(calls) if owns(call)}
    last_calls = {calls[index].agent: index for index in own}
    for index in last_calls.values():
        own[index] += calls[index].agent_reward
    for index in own.keys() & last_choices:
        own[index] += calls[index].agent_step_reward
        own[last_calls[calls[index].agent]] -= calls[index].agent_step_reward
    rest = [*trajectory.unplaced.values(), *steps.values()]
    return [calls[index] for index in own], list(own.values()), rest


def _why_not(trajectory: Trajectory) -> str:
    rollout = trajectory.rollout
    if rollout.reward is None or rollout.earnings.fault:
        return rollout.reason or rollout.status
    if trajectory.token_errors:
        return "no_token_ids"
    return "no_matching_calls" if trajectory.triplets else "no_calls"
