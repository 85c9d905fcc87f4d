"""Summaries of ended rollouts."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from agl._types import Rollout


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


def gains(before: Sequence[Rollout], after: Sequence[Rollout]) -> dict[int, tuple[float, float]]:
    """Both rewards of each task that has both, by its group number."""
    earlier = {r.group: r.reward for r in before if r.reward is not None}
    return {
        r.group: (earlier[r.group], r.reward)
        for r in after
        if r.reward is not None and r.group in earlier
    }


def change(before: Sequence[Rollout], after: Sequence[Rollout]) -> Change | None:
    """Student's interval. A bootstrap's is too narrow on a few dozen tasks."""
    differences = [new - old for old, new in gains(before, after).values()]
    if len(differences) < 2:
        return None
    mean = statistics.fmean(differences)
    margin = _student_975(len(differences) - 1) * standard_error(differences)
    return Change(len(differences), mean, mean - margin, mean + margin)


def standard_error(values: Sequence[float]) -> float:
    return statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else 0.0


def _student_975(degrees: int) -> float:
    """Fisher's expansion about the normal quantile, good to 0.01 from three degrees on."""
    terms = (1.959964, 2.372272, 2.822499, 2.555850, 1.589534)
    series = sum(term / degrees**power for power, term in enumerate(terms))
    return {1: 12.706, 2: 4.303}.get(degrees, series)


def commonest_failure(rollouts: Sequence[Rollout]) -> str:
    """One line on the failure that most of them share."""
    lines = Counter(
        f"{r.reason}: {(r.error or '').splitlines()[0]}" for r in rollouts if r.reason and r.error
    )
    return lines.most_common(1)[0][0] if lines else "they were cancelled"
