"""Scores a pass over held-out tasks, and compares two passes over the same tasks."""

from collections.abc import Sequence
from dataclasses import dataclass

from agl._contracts.options import ReturnOptions
from agl._contracts.returns import Returns, are_equal, return_of, returns, score_floor
from agl._contracts.rollouts import Rollout
from agl._contracts.store import StoreReader
from agl._reports.leaks import identities
from agl._reports.scores import Change, History, Score, change, gains, lowest_return, score
from agl._storage.scanning import scan


@dataclass(frozen=True)
class ScoredPass:
    """One pass over the held-out tasks."""

    step: int
    rollouts: list[Rollout]
    returns: Returns
    score: Score


@dataclass(frozen=True)
class Comparison:
    before: ScoredPass | None
    """The first validation, or an evaluation's baseline. None if it had no baseline."""
    after: ScoredPass
    change: Change | None

    @property
    def moved(self) -> dict[int, tuple[float, float]]:
        """Both returns of each task whose return changed, by its index."""
        both = gains(self.before.returns, self.after.returns) if self.before else {}
        return {index: pair for index, pair in both.items() if not are_equal(pair)}


def compared(
    before: Sequence[Rollout], after: Sequence[Rollout], options: ReturnOptions, lowest: float = 0.0
) -> Comparison:
    """Failures in both passes count as the same floor. `before` may be empty."""
    floor = score_floor(map(return_of, (*before, *after)), lowest)

    def measured(rollouts: Sequence[Rollout]) -> ScoredPass:
        values = returns(rollouts, options, floor)
        step = rollouts[0].step if rollouts else 0
        return ScoredPass(step, list(rollouts), values, score(rollouts, values))

    last = measured(after)
    if not before:
        return Comparison(None, last, None)
    first, tasks = measured(before), identities([each.task for each in after])
    return Comparison(first, last, change(first.returns, last.returns, tasks))


async def first_and_last(
    store: StoreReader, run: str, history: History, options: ReturnOptions
) -> Comparison | None:
    """Compares a run's first validation with its last. None until it has one."""
    if not (steps := [step for step, values in history.items() if "val_reward" in values]):
        return None
    first, last = [await validation_at(store, run, step) for step in (steps[0], steps[-1])]
    return compared(first, last, options, lowest_return(history))


async def validation_at(store: StoreReader, run: str, step: int) -> list[Rollout]:
    """The rollouts of this step's latest validation. Any earlier one was interrupted."""
    by_task = {rollout.group: rollout async for rollout in scan(store, run, "val", step)}
    return [by_task[task] for task in sorted(by_task)]
