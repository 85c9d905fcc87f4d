"""From a group's rewards to each call's advantage."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from agl.plugin import Trajectory, Triplet
from agl_algorithm_rl._options import GRPOOptions

_EPSILON = 1e-6

# The calls of one rollout, each with its advantage.
Credited = list[tuple[Triplet, float]]


def advantages(rewards: Sequence[Sequence[float]], *, scale: bool = True) -> list[list[float]]:
    """`rewards[i][j]` belongs to call j of rollout i. Each rollout has one vote."""
    baseline = fmean(fmean(calls) for calls in rewards)
    squares = sum(fmean((reward - baseline) ** 2 for reward in calls) for calls in rewards)
    spread = math.sqrt(squares / (len(rewards) - 1)) + _EPSILON if scale else 1.0
    return [[(reward - baseline) / spread for reward in calls] for calls in rewards]


@dataclass
class Batch:
    rollouts: list[Credited] = field(default_factory=list)
    verdicts: dict[str, str | None] = field(default_factory=dict)
    """For every rollout, why it is left out, or None."""


def assemble(
    groups: Sequence[Sequence[Trajectory]], selects: Callable[[Triplet], bool], options: GRPOOptions
) -> Batch:
    batch = Batch()
    for group in groups:
        scored: list[tuple[str, list[Triplet], float]] = []
        earned = [each.rollout.reward for each in group if each.rollout.reward is not None]
        for trajectory in group:
            rollout, calls = trajectory.rollout, list(filter(selects, trajectory.triplets))
            reward = _reward(trajectory, min(earned, default=None), options)
            if reward is None:
                batch.verdicts[rollout.id] = rollout.reason or rollout.status
            elif trajectory.token_errors:
                batch.verdicts[rollout.id] = "no_token_ids"
            elif not calls:
                reason = "no_matching_calls" if trajectory.triplets else "no_calls"
                batch.verdicts[rollout.id] = rollout.reason or reason
            else:
                scored.append((rollout.id, calls, reward))
        rewards = [[reward + _bonus(call) for call in calls] for _, calls, reward in scored]
        flat = [reward for calls in rewards for reward in calls]
        verdict = None
        if len(scored) < 2:
            verdict = "group_too_small"
        elif math.isclose(min(flat), max(flat), rel_tol=1e-12):
            verdict = "equal_rewards"
        else:
            credit = advantages(rewards, scale=options.scale_advantages)
            for (_, calls, _), values in zip(scored, credit, strict=True):
                batch.rollouts.append(list(zip(calls, values, strict=True)))
        batch.verdicts |= {id: verdict for id, _, _ in scored}
    return batch


def _bonus(call: Triplet) -> float:
    """A failed rollout keeps its step penalties but no step gains, or looping would pay."""
    return call.step_reward if call.reward is not None else min(call.step_reward, 0.0)


def _reward(trajectory: Trajectory, lowest: float | None, options: GRPOOptions) -> float | None:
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
