"""Summaries of ended rollouts."""

import random
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from agl._types import Rollout

_RESAMPLES = 2000


@dataclass(frozen=True)
class Score:
    """`mean_reward` is over the tasks that succeeded: a failure has no reward, and is not a 0."""

    tasks: int
    succeeded: int
    failed: int
    mean_reward: float | None
    failures: dict[str, int]


@dataclass(frozen=True)
class Change:
    """The mean difference over the tasks scored both times, and its paired 95% interval."""

    pairs: int
    difference: float
    low: float
    high: float


def score(rollouts: Sequence[Rollout]) -> Score:
    rewards = [r.reward for r in rollouts if r.reward is not None]
    return Score(
        tasks=len(rollouts),
        succeeded=len(rewards),
        failed=len(rollouts) - len(rewards),
        mean_reward=statistics.fmean(rewards) if rewards else None,
        failures=dict(Counter(r.reason or r.status for r in rollouts if r.reward is None)),
    )


def change(before: Sequence[Rollout], after: Sequence[Rollout]) -> Change | None:
    """A percentile bootstrap over tasks."""
    earlier = {r.group: r.reward for r in before if r.reward is not None}
    gains = [
        r.reward - earlier[r.group] for r in after if r.reward is not None and r.group in earlier
    ]
    if len(gains) < 2:
        return None
    draw = random.Random(0)
    means = [statistics.fmean(draw.choices(gains, k=len(gains))) for _ in range(_RESAMPLES)]
    low, *_, high = statistics.quantiles(means, n=40)
    return Change(len(gains), statistics.fmean(gains), low, high)


def commonest_failure(rollouts: Sequence[Rollout]) -> str:
    """One line on the failure that most of them share."""
    lines = Counter(
        f"{r.reason}: {(r.error or '').splitlines()[0]}" for r in rollouts if r.reason and r.error
    )
    return lines.most_common(1)[0][0] if lines else "they were cancelled"
