"""From a group's rewards to each call's advantage."""

from collections.abc import Sequence
from statistics import fmean, stdev

from agl_algorithm_rl._batch import Batch, Groups, Selects, why_incomparable
from agl_algorithm_rl._credit import Credit, equal, smoothed
from agl_algorithm_rl._options import GRPOOptions

_EPSILON = 1e-6


def advantages(
    outcomes: Sequence[float],
    steps: Sequence[Sequence[float]],
    credit: Credit = equal,
    *,
    scale: bool = True,
) -> list[Sequence[float]]:
    """`steps[i][j]` is the step reward of call j of rollout i.

    A rollout's advantage is its return less the group's mean. `credit` gets it in parts that add up
    to it: the outcome's, and one for each call.
    """
    pairs = list(zip(outcomes, steps, strict=True))
    spread = stdev(outcome + sum(own) for outcome, own in pairs) + _EPSILON if scale else 1.0
    mean_outcome, mean_sum = fmean(outcomes), fmean(map(sum, steps))
    return [
        credit(
            (outcome - mean_outcome) / spread,
            [(step - mean_sum / len(own)) / spread for step in own],
        )
        for outcome, own in pairs
    ]


def assemble(
    groups: Groups, selects: Selects, options: GRPOOptions, credit: Credit = equal
) -> Batch:
    batch = Batch()
    for rivals in batch.rivals(groups, selects, options):
        outcomes = [each.reward for each in rivals]
        steps = [smoothed(each.step_rewards, options.reward_smoothing) for each in rivals]
        if reason := why_incomparable(rivals):
            batch.leave(rivals, reason)
            continue
        shares = advantages(outcomes, steps, credit, scale=options.scale_advantages)
        for rollout, own in zip(rivals, shares, strict=True):
            batch.take(rollout, own)
    return batch
