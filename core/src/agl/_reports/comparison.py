"""A run's before and after, task by task. The terminal and the dashboard both show this."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from agl._contracts.options import ReturnOptions, parse
from agl._contracts.rollouts import Mode, Rollout
from agl._contracts.store import StoreReader
from agl._reports.scores import Change, Returns, Score, change, score, side_by_side
from agl._storage.scanning import scan


@dataclass(frozen=True)
class Measurement:
    """One pass over the held-out tasks."""

    step: int
    rollouts: list[Rollout]
    returns: Returns
    score: Score


@dataclass(frozen=True)
class Comparison:
    before: Measurement | None
    """The first validation, or an evaluation's baseline. None if it had no baseline."""
    after: Measurement
    change: Change | None


async def compare(store: StoreReader, run: str, settings: Mapping[str, Any]) -> Comparison | None:
    """None until the run has measured something. `settings` say what a failure counts as."""
    metrics = await store.metrics(run)
    if validated := [step for step, values in metrics.items() if "val_reward" in values]:
        steps, lowest = [validated[0], validated[-1]], metrics[validated[-1]].get("val_lowest", 0)
        passes = [await _latest_pass(store, run, "val", step) for step in steps]
    else:  # an evaluation's model is step 0, and its baseline step 1
        steps, lowest = [1, 0], 0.0
        passes = [await _latest_pass(store, run, "eval", step) for step in steps]
    if not passes[1]:
        return None
    returns = side_by_side(passes, parse(ReturnOptions, settings), lowest)
    before, after = (
        Measurement(step, rollouts, values, score(rollouts, values))
        for step, rollouts, values in zip(steps, passes, returns, strict=True)
    )
    return Comparison(before if before.rollouts else None, after, change(*returns))


async def _latest_pass(store: StoreReader, run: str, mode: Mode, step: int) -> list[Rollout]:
    """Any pass before it was interrupted."""
    by_task = {rollout.group: rollout async for rollout in scan(store, run, mode, step)}
    return [by_task[task] for task in sorted(by_task)]
