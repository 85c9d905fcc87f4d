"""What became of each held-out task, over one pass or two."""

from dataclasses import dataclass
from typing import Literal, get_args

from agl._contracts.rollouts import Rollout
from agl._reports.breakdown import mean_at
from agl._reports.comparison import Comparison, ScoredPass
from agl._reports.verdicts import VerdictOptions

Kind = Literal["fixed", "broken", "newly_failed", "wrong"]
"""Its return rose, or fell; it fails and did not before; its return is below `success_reward`."""


@dataclass(frozen=True)
class TaskScore:
    mean: float | None
    """Over its samples. None if none of them counts."""
    rollout: Rollout
    """The sample nearest to that mean."""


@dataclass(frozen=True)
class TaskResult:
    index: int
    before: TaskScore | None
    after: TaskScore
    change: float | None
    kinds: list[Kind]


def task_results(found: Comparison, options: VerdictOptions) -> list[TaskResult]:
    """A failure that is not the policy's has no return, so only `newly_failed` shows it."""
    size, moved, results = found.after.score.samples, found.moved, []
    earlier = found.before if found.is_pair else None
    for index in range(found.after.score.tasks):
        rows = range(index * size, (index + 1) * size)
        old = earlier.rollouts[rows.start : rows.stop] if earlier else []
        new = found.after.rollouts[rows.start : rows.stop]
        before = _score(earlier, rows) if earlier and len(old) == size else None
        after, change = _score(found.after, rows), None
        if before and before.mean is not None and after.mean is not None:
            change = (after.mean - before.mean) * (index in moved)
        was_sound = bool(old) and all(each.has_ended and not each.reason for each in old)
        holds: dict[Kind, bool] = {
            "fixed": (change or 0) > 0,
            "broken": (change or 0) < 0,
            "newly_failed": was_sound and any(each.reason for each in new),
            "wrong": any(options.verdict(each) in ("wrong", "partly_right") for each in new),
        }
        results.append(TaskResult(index, before, after, change, [k for k in holds if holds[k]]))
    return results


def count_kinds(results: list[TaskResult]) -> dict[Kind, int]:
    return {kind: sum(kind in each.kinds for each in results) for kind in get_args(Kind)}


def _score(scored: ScoredPass, rows: range) -> TaskScore:
    mean = mean_at(scored.returns, rows)

    def distance(row: int) -> float:
        value = scored.returns[row]
        return float("inf") if value is None or mean is None else abs(value - mean)

    return TaskScore(mean, scored.rollouts[min(rows, key=distance)])
