"""Summaries of ended rollouts."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from agl._contracts.options import ReturnOptions
from agl._contracts.returns import returns
from agl._contracts.rollouts import Rollout


@dataclass(frozen=True)
class Score:
    """`mean_reward` is the mean return of the `scored` tasks: a crash has none, and is not a 0."""

    tasks: int
    succeeded: int
    failed: int
    mean_reward: float | None
    failures: dict[str, int]
    scored: int


@dataclass(frozen=True)
class Change:
    """The mean difference over the tasks scored both times, and its paired 95% interval."""

    pairs: int
    difference: float
    low: float
    high: float


Returns = Sequence[float | None]
"""One for each task, in the dataset's order."""


def score(rollouts: Sequence[Rollout], values: Returns) -> Score:
    counted = [value for value in values if value is not None]
    failures = Counter(r.reason or r.status for r in rollouts if r.reward is None)
    return Score(
        tasks=len(rollouts),
        succeeded=len(rollouts) - failures.total(),
        failed=failures.total(),
        mean_reward=statistics.fmean(counted) if counted else None,
        failures=dict(failures),
        scored=len(counted),
    )


def side_by_side(
    runs: Sequence[Sequence[Rollout]], options: ReturnOptions, lowest: float = 0.0
) -> list[Returns]:
    """The returns of several passes over the same tasks, with one floor for all their failures."""
    values = iter(returns([rollout for run in runs for rollout in run], options, lowest))
    return [[next(values) for _ in run] for run in runs]


def gains(before: Returns, after: Returns) -> dict[int, tuple[float, float]]:
    """Both returns of each task that has both, by its index."""
    pairs = enumerate(zip(before, after, strict=False))
    return {i: (old, new) for i, (old, new) in pairs if old is not None and new is not None}


def change(before: Returns, after: Returns) -> Change | None:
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
