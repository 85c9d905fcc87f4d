"""From a group's rewards to each call's advantage."""

import math
from collections.abc import Sequence
from statistics import fmean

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
    """`steps[i][j]` is the step reward of call j of rollout i. Each rollout has one vote."""
    mean_outcome, mean_step = fmean(outcomes), fmean(map(fmean, steps))
    centred = [
        (outcome - mean_outcome, [step - mean_step for step in own])
        for outcome, own in zip(outcomes, steps, strict=True)
    ]
    squares = sum(fmean((outcome + step) ** 2 for step in own) for outcome, own in centred)
    spread = math.sqrt(squares / (len(outcomes) - 1)) + _EPSILON if scale else 1.0
    return [credit(outcome / spread, [step / spread for step in own]) for outcome, own in centred]


def assemble(
    groups: Groups, selects: Selects, options: GRPOOptions, credit: Credit = equal
) -> Batch:
    batch = Batch()
    for rivals in batch.rivals(groups, selects, options):
        outcomes = [each.reward for each in rivals]
        steps = [smoothed(each.step_rewards, options.reward_smoothing) for each in rivals]
        if reason := why_incomparable(list(map(equal, outcomes, steps))):
            batch.leave(rivals, reason)
            continue
        shares = advantages(outcomes, steps, credit, scale=options.scale_advantages)
        for rollout, own in zip(rivals, shares, strict=True):
            batch.take(rollout, own)
    return batch
