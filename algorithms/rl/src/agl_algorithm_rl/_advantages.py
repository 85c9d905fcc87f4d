"""From a group's rewards to each call's advantage."""

import functools
from collections.abc import Callable, Sequence
from statistics import fmean, stdev

from agl.plugin import why_incomparable
from agl_algorithm_rl._batch import Batch, Groups, Selects
from agl_algorithm_rl._credit import Credit, equal, smoothed
from agl_algorithm_rl._options import GRPOOptions

_EPSILON = 1e-6


Advantages = Callable[[list[float]], Sequence[float]]


def group_relative(returns: list[float], *, scale: bool = True) -> list[float]:
    mean, spread = fmean(returns), stdev(returns) + _EPSILON if scale else 1.0
    return [(each - mean) / spread for each in returns]


def leave_one_out(returns: list[float]) -> list[float]:
    """RLOO: each return less the mean of the others."""
    return [each - (sum(returns) - each) / (len(returns) - 1) for each in returns]


def max_likelihood(returns: list[float]) -> list[float]:
    """MaxRL divides by the mean, so that a rare success counts most. That needs returns from 0."""
    mean = fmean(returns)
    return [(each - mean) / (mean - min(0.0, *returns) + _EPSILON) for each in returns]


def call_advantages(
    outcomes: Sequence[float],
    steps: Sequence[Sequence[float]],
    credit: Credit = equal,
    advantages: Advantages = group_relative,
) -> list[Sequence[float]]:
    """`steps[i][j]` is the step reward of call j of rollout i.

    `credit` gets a rollout's advantage in parts that add up to it: one for each call, which is its
    step reward less an even share of the group's mean, and the rest for the outcome.
    """
    returns = [outcome + sum(own) for outcome, own in zip(outcomes, steps, strict=True)]
    whole, mean_sum = advantages(returns), fmean(map(sum, steps))
    unit = stdev(whole) / (stdev(returns) or 1.0)  # what a reward of 1 is worth as an advantage
    parts = [[(step - mean_sum / len(own)) * unit for step in own] for own in steps]
    return [credit(each - sum(own), own) for each, own in zip(whole, parts, strict=True)]


def assemble(
    groups: Groups,
    selects: Selects,
    options: GRPOOptions,
    credit: Credit = equal,
    advantages: Advantages | None = None,
) -> Batch:
    advantages = advantages or functools.partial(group_relative, scale=options.scale_advantages)
    batch = Batch()
    for rivals in batch.rivals(groups, selects, options):
        outcomes = [each.reward for each in rivals]
        steps = [smoothed(each.step_rewards, options.reward_smoothing) for each in rivals]
        if reason := why_incomparable(rivals):
            if not options.teacher:
                batch.leave(rivals, reason)
                continue
            shares = [[0.0] * len(own) for own in steps]
        else:
            shares = call_advantages(outcomes, steps, credit, advantages)
        for rollout, own in zip(rivals, shares, strict=True):
            batch.take(rollout, own)
    return batch
