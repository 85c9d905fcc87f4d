"""Which rollouts of a group can be learnt from, and what each earned."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from agl._options import Options
from agl._types import Trajectory, Triplet


class GroupOptions(Options):
    """The settings of any algorithm that learns from groups of rollouts."""

    tasks_per_step: int = Field(default=8, ge=1)
    group_size: int = Field(default=8, ge=1)
    temperature: float = Field(default=1.0, gt=0)
    exhausted_reward: Literal["lowest", "drop"] | float = "lowest"
    failure_reward: Literal["lowest", "drop"] | float = "drop"
    val_every: int = Field(default=20, ge=1)
    save_every: int = Field(default=1, ge=1)
    max_idle_steps: int = Field(default=10, ge=1)


@dataclass(frozen=True)
class Scored:
    """A rollout that can be trained on."""

    id: str
    reward: float
    calls: list[Triplet]
    step_rewards: list[float]
    """One for each call."""

    @property
    def total(self) -> float:
        """The rollout's one vote: the mean reward of its calls."""
        return self.reward + sum(self.step_rewards) / len(self.calls)


def sift(
    group: Sequence[Trajectory], selects: Callable[[Triplet], bool], options: GroupOptions
) -> tuple[list[Scored], dict[str, str | None]]:
    """The rollouts that can be trained on, and for each of the others the reason why not."""
    scored: list[Scored] = []
    reasons: dict[str, str | None] = {}
    earned = [each.rollout.reward for each in group if each.rollout.reward is not None]
    for trajectory in group:
        rollout, calls = trajectory.rollout, list(filter(selects, trajectory.triplets))
        reward = _reward(trajectory, min(earned, default=None), options)
        if reward is None:
            reasons[rollout.id] = rollout.reason or rollout.status
        elif trajectory.token_errors:
            reasons[rollout.id] = "no_token_ids"
        elif not calls:
            reason = "no_matching_calls" if trajectory.triplets else "no_calls"
            reasons[rollout.id] = rollout.reason or reason
        else:
            scored.append(Scored(rollout.id, reward, calls, list(map(_bonus, calls))))
    return scored, reasons


def _bonus(call: Triplet) -> float:
    """A failed rollout keeps its step penalties but no step gains, or looping would pay."""
    return call.step_reward if call.reward is not None else min(call.step_reward, 0.0)


def _reward(trajectory: Trajectory, lowest: float | None, options: GroupOptions) -> float | None:
    rollout = trajectory.rollout
    if rollout.exhausted:
        rule = options.exhausted_reward
    elif rollout.reason in ("agent_error", "timeout"):
        rule = options.failure_reward
    else:
        return rollout.reward
    if isinstance(rule, str):
        return lowest if rule == "lowest" else None
    return rule
