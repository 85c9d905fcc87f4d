"""Which rollouts of a group can be learnt from, and what each earned."""

import dataclasses
import functools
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
class ScoredRollout:
    """A rollout that can be trained on."""

    id: str
    reward: float
    calls: list[Triplet]
    step_rewards: list[float]
    """One for each call. A reward that names an agent goes to that agent's latest call."""
    finished: bool = True
    """False if it failed. Then `reward` is all that it counts as."""

    @property
    def total(self) -> float:
        """Its return."""
        return add_up(self.reward, self.step_rewards)


class ScoredGroup:
    """One task's rollouts, as training compares them. `selects` says which calls may train."""

    def __init__(
        self, group: Sequence[Trajectory], selects: Selects, options: ReturnOptions
    ) -> None:
        self._group, self._selects, self._options = group, selects, options

    @functools.cached_property
    def rollouts(self) -> list[ScoredRollout]:
        """Those that can be trained on, each with all its calls."""
        return _score(self._group, self._selects, lambda call: True, self._options)

    @property
    def dropped(self) -> dict[str, str | None]:
        """For each of the others, by its id, the reason why not."""
        usable = {each.id for each in self.rollouts}
        return {t.rollout.id: _why_not(t) for t in self._group if t.rollout.id not in usable}

    @functools.cached_property
    def subgroups(self) -> list[list[ScoredRollout]]:
        """The rollouts again, once for each policy and for each agent with rewards of its own.

        Advantages are computed within a subgroup, or one player's gain and the other's loss would
        cancel. With one agent there is one subgroup.
        """
        selects = self._selects
        calls = [call for each in self._group for call in each.triplets if selects(call)]
        rewarded = {call.agent for call in calls if call.agent_reward or call.agent_step_reward}

        def key_of(call: Triplet) -> tuple[str | None, str | None]:
            return call.policy, call.agent if call.agent in rewarded else None

        def members(key: tuple[str | None, str | None]) -> list[ScoredRollout]:
            return _score(
                self._group,
                lambda call: selects(call) and key_of(call) == key,
                lambda call: call.policy == key[0] or not selects(call),
                self._options,
            )

        return list(filter(None, map(members, dict.fromkeys(map(key_of, calls)))))

    @property
    def has_signal(self) -> bool:
        """Whether some rollout did better than another."""
        return not all(map(skip_reason, self.subgroups))

    @property
    def is_flat(self) -> bool:
        """Whether the rewards are equal, or the policy failed every time.

        A group that has no signal because its runners or its reward failed is not flat.
        """
        ended = [each.rollout.earnings for each in self._group if each.rollout.has_ended]
        if len(ranked := [each for each in ended if each.fault in (None, "policy")]) < 2:
            return False
        if self.subgroups:
            return not self.has_signal
        floor = group_floor(list(map(earned_return, ranked)))  # no tokens, or none finished
        ranks = (rank(each, self._options, floor) for each in ranked)
        return not (values := [each for each in ranks if each is not None]) or are_equal(values)


def skip_reason(rollouts: Sequence[ScoredRollout]) -> str | None:
    """Why a comparison of these rollouts teaches nothing. None if their returns differ."""
    if len(rollouts) < 2:
        return "group_too_small"
    return "equal_rewards" if are_equal([each.total for each in rollouts]) else None


def _score(
    group: Sequence[Trajectory], owns: Selects, shares: Selects, options: ReturnOptions
) -> list[ScoredRollout]:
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
            scored.append(ScoredRollout(each.rollout.id, outcome, calls, steps, not own.fault))
    return scored


def _placed(
    trajectory: Trajectory, owns: Selects, shares: Selects
) -> tuple[list[Triplet], list[float], list[float]]:
    """The calls that it `owns`, the step reward of each, and the rewards that go with none.

    The step rewards of calls that it only `shares` count among the last.
    """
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
