"""From a group's rewards to each call's advantage."""

from collections.abc import Callable, Sequence
from statistics import fmean, stdev

from agl.plugin import ScoredRollout, reaches, skip_reason
from agl_algorithm_rl._batch import Batch, Groups, Selects
from agl_algorithm_rl._credit import Credit, equal, smoothed
from agl_algorithm_rl._options import AdvantageOptions

_EPSILON = 1e-6


Advantages = Callable[[list[float]], Sequence[float]]


def group_relative(returns: list[float]) -> list[float]:
    mean, spread = fmean(returns), stdev(returns) + _EPSILON
    return [(each - mean) / spread for each in returns]


def centered(returns: list[float]) -> list[float]:
    """Dr. GRPO does not divide by the standard deviation."""
    mean = fmean(returns)
    return [each - mean for each in returns]


def leave_one_out(returns: list[float]) -> list[float]:
    """RLOO: each return less the mean of the others."""
    return [each - (sum(returns) - each) / (len(returns) - 1) for each in returns]


def max_likelihood(returns: list[float]) -> list[float]:
    """MaxRL divides by the mean, so that a rare success counts most. That needs returns from 0."""
    mean = fmean(returns)
    return [(each - mean) / (mean - min(0.0, *returns) + _EPSILON) for each in returns]


ADVANTAGES: dict[str, Advantages] = {
    "grpo": group_relative,
    "dr_grpo": centered,
    "rloo": leave_one_out,
    "maxrl": max_likelihood,
}


def call_advantages(
    outcomes: Sequence[float],
    steps: Sequence[Sequence[float]],
    credit: Credit = equal,
    advantages: Advantages = group_relative,
) -> list[Sequence[float]]:
    """`steps[i][j]` is the step reward of call j of rollout i.

    A rollout's advantage is split into parts that add up to it. Each call's part is its step reward
    minus a baseline, and the rest is the outcome's part. `credit` turns these into advantages.
    """
    returns = [outcome + sum(own) for outcome, own in zip(outcomes, steps, strict=True)]
    whole, mean_sum = advantages(returns), fmean(map(sum, steps))
    unit = stdev(whole) / (stdev(returns) or 1.0)  # what a reward of 1 is worth as an advantage
    parts = [[(step - mean_sum / len(own)) * unit for step in own] for own in steps]
    return [credit(each - sum(own), own) for each, own in zip(whole, parts, strict=True)]


def length_advantages(group: Sequence[ScoredRollout], success_reward: float) -> list[float]:
    """How much shorter each is than the mean, as a share of the longest, times the pass rate.

    Where nothing passes, length is free, so giving up early never pays.
    """
    lengths = [sum(len(call.response_ids) for call in each.calls) for each in group]
    passed = fmean(each.finished and reaches(each.total, success_reward) for each in group)
    return [passed * (fmean(lengths) - own) / max(*lengths, 1) for own in lengths]


def assemble(
    groups: Groups,
    selects: Selects,
    options: AdvantageOptions,
    credit: Credit = equal,
    advantages: Advantages | None = None,
    *,
    keeps_equal: bool = False,
    success_reward: float = 1.0,
) -> Batch:
    """With `keeps_equal`, groups of equal reward stay, with advantages of 0."""
    advantages = advantages or ADVANTAGES[options.advantages or "grpo"]
    batch = Batch()
    for subgroup in batch.subgroups(groups, selects, options):
        outcomes = [each.reward for each in subgroup]
        steps = [smoothed(each.step_rewards, options.reward_smoothing) for each in subgroup]
        bonuses = [0.0] * len(subgroup)
        if options.length_cost:
            # Added after any scaling, which would blow it up in a group where all succeed.
            failure, success = advantages([0.0, abs(success_reward) or 1.0])
            worth = options.length_cost * (success - failure)
            bonuses = [worth * each for each in length_advantages(subgroup, success_reward)]
        if reason := skip_reason(subgroup):
            if not (keeps_equal or any(bonuses)):
                batch.drop(subgroup, reason)
                continue
            shares = [[0.0] * len(own) for own in steps]
        else:
            shares = call_advantages(outcomes, steps, credit, advantages)
        for rollout, own, bonus in zip(subgroup, shares, bonuses, strict=True):
            batch.add(rollout, [each + bonus for each in own])
    return batch
