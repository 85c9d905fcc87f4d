"""Summaries of ended rollouts."""

import json
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from agl._contracts.earnings import Earnings
from agl._contracts.options import ScoreOptions
from agl._contracts.returns import Returns, Standing, earned_return, returns, worst_case
from agl._contracts.rollouts import Rollout, Task
from agl._reports.leaks import identities

History = Mapping[int, Mapping[str, float]]
"""A run's metrics, by step."""


@dataclass(frozen=True)
class Score:
    """`mean_reward` covers the `scored` tasks: those that finished, and the policy's failures."""

    tasks: int
    succeeded: int
    failed: int
    mean_reward: float | None
    failures: dict[str, int]
    scored: int
    unfinished: int
    """Still under way, or interrupted."""
    samples: int
    """Rollouts of each task. Every count but `tasks` is of rollouts."""


@dataclass(frozen=True)
class Change:
    """The mean difference over the tasks scored both times, and its paired 95% interval."""

    pairs: int
    """How many different tasks those are, or with the setting `by`, how many values."""
    difference: float
    low: float
    high: float


@dataclass(frozen=True)
class JudgedChange(Change):
    """A judge's. A win adds 0.5 and a loss takes 0.5, so `difference` lies between those."""

    wins: int
    ties: int
    losses: int
    length_ratio: float | None
    """How many times as long the winning replies are as those that they beat."""

    @property
    def is_much_longer(self) -> bool:
        return (self.length_ratio or 0) >= 1.5


def score(rollouts: Sequence[Rollout], values: Returns, samples: int = 1) -> Score:
    counted = [value for value in values if value is not None]
    failures = Counter(r.reason for r in rollouts if r.reason)
    ended = sum(rollout.has_ended for rollout in rollouts)
    return Score(
        tasks=len(rollouts) // samples,
        succeeded=ended - failures.total(),
        failed=failures.total(),
        mean_reward=statistics.fmean(counted) if counted else None,
        failures=dict(failures),
        scored=len(counted),
        unfinished=len(rollouts) - ended,
        samples=samples,
    )


def agent_means(earned: Sequence[Earnings]) -> dict[str, float]:
    """Each agent's own rewards, over the rollouts that finished. In a return they may cancel."""
    finished = [each.agent_rewards for each in earned if earned_return(each) is not None]
    names = sorted({name for own in finished for name in own})
    return {name: statistics.fmean(own.get(name, 0.0) for own in finished) for name in names}


def units_of(tasks: Sequence[Task], by: str | None) -> list[str]:
    """For each task, what it shares with those that are not independent of it."""
    if not by:
        return identities(tasks)
    values = (task.get(by) for task in tasks)
    return [each if isinstance(each, str) else json.dumps(each, sort_keys=True) for each in values]


def validation_metrics(
    rollouts: Sequence[Rollout], options: ScoreOptions, floor: float
) -> dict[str, float]:
    """Empty if no rollout counts. `floor` is the run's, which these rollouts have lowered."""
    values = returns(rollouts, options, floor)
    tasks = units_of([rollout.task for rollout in rollouts], options.by)
    if not (counted := [pair for pair in zip(values, tasks, strict=True) if pair[0] is not None]):
        return {}
    scored = [value for value in values if value is not None]
    return {
        "val_reward": statistics.fmean(scored),
        "val_error": standard_error(scored, [task for _, task in counted]),
        "val_failed": sum(bool(rollout.earnings.fault) for rollout in rollouts),
        "val_lowest": floor,
        "val_worst_case": statistics.fmean(worst_case(values, floor)),
    }


def standings(history: History) -> dict[int, Standing]:
    """The standing of each validated step. The first release stored no worst case."""
    return {
        step: Standing(m.get("val_worst_case", m["val_reward"]), int(m.get("val_failed", 0)))
        for step, m in history.items()
        if "val_reward" in m
    }


def lowest_return(history: History) -> float:
    """The floor of a run's scores: the lower of 0 and the lowest return that it has seen."""
    names = ("lowest_return", "val_lowest")
    return min([0.0, *(m.get(name, 0.0) for m in history.values() for name in names)])


def gains(before: Returns, after: Returns) -> dict[int, tuple[float, float]]:
    """Both returns of each task that has both, by its index."""
    pairs = enumerate(zip(before, after, strict=False))
    return {i: (old, new) for i, (old, new) in pairs if old is not None and new is not None}


def change(
    before: Returns, after: Returns, tasks: Sequence[Hashable] = (), *, best_of: int = 1
) -> Change | None:
    """Student's interval. A bootstrap's is too narrow on a few dozen tasks.

    `tasks` has one value for each row, which copies of a task share. If `after` was picked as the
    `best_of` several, the interval is widened so that it holds for them all (Bonferroni).
    """
    paired = gains(before, after)
    differences = [new - old for old, new in paired.values()]
    units = [tasks[index] if tasks else index for index in paired]
    if not (bounds := interval(differences, units, 0.05 / best_of)):
        return None
    return Change(len(set(units)), statistics.fmean(differences), *bounds)


def interval(
    values: Sequence[float], units: Sequence[Hashable], risk: float = 0.05
) -> tuple[float, float] | None:
    """Of the mean. None with fewer than two units."""
    if (count := len(set(units))) < 2:
        return None
    room = margin(standard_error(values, units), count, risk)
    return (mean := statistics.fmean(values)) - room, mean + room


def margin(error: float, units: int, risk: float = 0.05) -> float:
    """Half the width of the interval of a mean with this standard error."""
    return _student(1 - risk / 2, units - 1) * error


def standard_error(values: Sequence[float], units: Sequence[Hashable]) -> float:
    """The standard error of the mean, clustered by unit: copies of a task are not independent."""
    mean, residuals = statistics.fmean(values), defaultdict[Hashable, float](float)
    for value, unit in zip(values, units, strict=True):
        residuals[unit] += value - mean
    if (count := len(residuals)) < 2:
        return 0.0
    return math.hypot(*residuals.values()) * math.sqrt(count / (count - 1)) / len(values)


def _student(share: float, degrees: int) -> float:
    """The quantile: exact for one and two degrees, and then Fisher's expansion, good to 3%."""
    if degrees == 1:
        return math.tan(math.pi * (share - 0.5))
    if degrees == 2:
        return (2 * share - 1) / math.sqrt(2 * share * (1 - share))
    z = statistics.NormalDist().inv_cdf(share)
    terms = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return sum(term / degrees**power for power, term in enumerate(terms))


def commonest_failure(rollouts: Sequence[Rollout], *, whole: bool = False) -> str:
    """One line on the most common failure. With `whole`, its traceback too."""
    failed = [f"{r.reason}: {r.error}" for r in rollouts if r.reason and r.error]
    if not failed:
        return "they were cancelled"
    ((line, _),) = Counter(text.splitlines()[0] for text in failed).most_common(1)
    return next(text for text in failed if text.startswith(line)).rstrip() if whole else line
