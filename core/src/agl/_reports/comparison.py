"""Scores a pass over held-out tasks, and compares two passes over the same tasks."""

from collections.abc import Sequence
from dataclasses import dataclass

from agl._contracts.options import ScoreOptions
from agl._contracts.returns import Returns, are_equal, return_of, returns, score_floor
from agl._contracts.rollouts import REPLY_LENGTH, Rollout
from agl._contracts.store import StoreReader
from agl._reports.breakdown import ConstantAnswer, ValueScore, by_value, constant_answer, mean_at
from agl._reports.scores import (
    Change,
    History,
    JudgedChange,
    Score,
    change,
    gains,
    interval,
    lowest_return,
    score,
    standings,
    units_of,
)
from agl._storage.scanning import scan


@dataclass(frozen=True)
class ScoredPass:
    """One pass over the held-out tasks."""

    step: int
    rollouts: list[Rollout]
    returns: Returns
    score: Score
    interval: tuple[float, float] | None
    """The 95% interval of its mean."""
    units: int
    """How many independent tasks that mean rests on."""


@dataclass(frozen=True)
class Comparison:
    before: ScoredPass | None
    """The first validation, or an evaluation's baseline. None if it had no baseline."""
    after: ScoredPass
    change: Change | None
    by: dict[str, ValueScore]
    """For each value of the column that the setting `by` names."""
    constant: ConstantAnswer | None

    @property
    def is_pair(self) -> bool:
        """A run's only validation is both its first and its last, and no pair."""
        return self.before is not None and self.before.rollouts[:1] != self.after.rollouts[:1]

    @property
    def moved(self) -> dict[int, tuple[float, float]]:
        """Both returns of each task whose return changed, by its index."""
        size, passes = self.after.score.samples, filter(None, (self.before, self.after))
        rows = [range(n * size, (n + 1) * size) for n in range(self.after.score.tasks)]
        means = [[mean_at(each.returns, own) for own in rows] for each in passes]
        both = gains(*means) if self.before else {}
        return {index: pair for index, pair in both.items() if not are_equal(pair)}


def compared(
    before: Sequence[Rollout],
    after: Sequence[Rollout],
    options: ScoreOptions,
    lowest: float = 0.0,
    *,
    samples: int = 1,
    best_of: int = 1,
) -> Comparison:
    """Failures in both passes count as the same floor. `before` may be empty.

    A task's `samples` are next to each other.
    """
    floor = score_floor(map(return_of, (*before, *after)), lowest)
    tasks = [each.task for each in max(after, before, key=len)]
    units = units_of(tasks, options.by)

    def measured(rollouts: Sequence[Rollout]) -> ScoredPass:
        values = returns(rollouts, options, floor)
        scored = {row: value for row, value in enumerate(values) if value is not None}
        bounds = interval(list(scored.values()), own := [units[row] for row in scored])
        step, counts = rollouts[0].step if rollouts else 0, score(rollouts, values, samples)
        return ScoredPass(step, list(rollouts), values, counts, bounds, len(set(own)))

    first, last = measured(before), measured(after)
    found = change(first.returns, last.returns, units, best_of=best_of)
    return Comparison(
        first if before else None,
        last,
        _judged(found, first, last) if found and options.judge else found,
        by_value(units, first.returns, last.returns, samples) if options.by else {},
        None if options.judge else constant_answer(tasks),
    )


def _judged(found: Change, before: ScoredPass, after: ScoredPass) -> JudgedChange:
    pairs = gains(before.returns, after.returns)
    won = [row for row, (old, new) in pairs.items() if new > old]
    lost = sum(new < old for old, new in pairs.values())
    lengths = [
        [each.rollouts[row].notes.get(REPLY_LENGTH) for each in (before, after)] for row in won
    ]
    old, new = (sum(pair[side] or 0 for pair in lengths if None not in pair) for side in (0, 1))
    counts = {"wins": len(won), "ties": len(pairs) - len(won) - lost, "losses": lost}
    return JudgedChange(**vars(found), **counts, length_ratio=new / old if old else None)


async def first_and_last(
    store: StoreReader, run: str, history: History, options: ScoreOptions
) -> Comparison | None:
    """Compares a run's first validation with its last. None until it has one."""
    if not (steps := list(standings(history))):
        return None
    first, last = [await validation_at(store, run, step) for step in (steps[0], steps[-1])]
    return compared(first, last, options, lowest_return(history))


async def gain_of_best(
    store: StoreReader, run: str, history: History, options: ScoreOptions, best: int | None
) -> Change | None:
    """From the first validation to that of step `best`, allowing for the others that it beat."""
    if best not in (steps := list(standings(history)))[1:]:
        return None
    first, chosen = [await validation_at(store, run, step) for step in (steps[0], best or 0)]
    return compared(first, chosen, options, lowest_return(history), best_of=len(steps) - 1).change


async def validation_at(store: StoreReader, run: str, step: int) -> list[Rollout]:
    """The rollouts of this step's latest validation. Any earlier one was interrupted."""
    by_task = {rollout.group: rollout async for rollout in scan(store, run, "val", step)}
    return [by_task[task] for task in sorted(by_task)]
