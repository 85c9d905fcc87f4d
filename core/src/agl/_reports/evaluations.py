"""Reads each evaluation that a run holds, with its own model, data and baseline.

Each evaluation stores its rollouts under an even step, and its baseline's under the next step.
"""

import contextlib
import dataclasses
from dataclasses import dataclass

from agl._contracts.rollouts import Filter, Rollout
from agl._contracts.store import StoreReader
from agl._reports.comparison import Comparison, compared
from agl._reports.task_results import TaskResult, task_results
from agl._reports.verdicts import VerdictOptions
from agl._storage.activity import EVALUATION, Activity, State, read_activities
from agl._storage.scanning import scan


@dataclass(frozen=True)
class Evaluation:
    model: str | None
    baseline: str | None
    data: str | None
    """The dataset's path. None if the tasks came from Python, or if it was not recorded."""
    state: State
    comparison: Comparison
    tasks: list[TaskResult]
    """Empty for recorded conversations, which are no tasks."""
    error: str | None = None
    """Why it stopped."""


async def next_slot(store: StoreReader, run: str) -> tuple[int, int]:
    """The version of a new evaluation's record, and the step of its rollouts."""
    if records := await read_activities(store, run, EVALUATION):
        return len(records), records[-1].about["step"] + 2
    return 0, 2 if await _has_first_step(store, run) else 0


async def recorded(
    store: StoreReader, run: str, record: Activity, options: VerdictOptions
) -> Evaluation:
    about = record.about
    after, before = [
        [_as_scored(each, options) async for each in scan(store, run, "eval", step)]
        for step in (about["step"], about["step"] + 1)
    ]
    found = compared(before, after, options, samples=about.get("samples", 1))
    names = about["model"], about["baseline"], about["data"]
    return Evaluation(*names, record.state, found, task_results(found, options), record.error)


def _as_scored(rollout: Rollout, options: VerdictOptions) -> Rollout:
    """Until its parts are in, it is unfinished: what its agent returned is not its reward."""
    unfinished = {"reward": None, "stored_earnings": None}
    return dataclasses.replace(rollout, **unfinished) if options.awaits_parts(rollout) else rollout


async def unrecorded(
    store: StoreReader, run: str, options: VerdictOptions, state: State
) -> list[Evaluation]:
    """The conversations that `agl host` kept, or the evaluations in a store of format 1 or 2.

    Those all have steps 0 and 1, so a new one begins wherever the first task comes again.
    """
    passes: list[tuple[list[Rollout], list[Rollout]]] = []
    if not await _has_first_step(store, run):
        return []
    async for each in scan(store, run, "eval"):
        if not passes or (each.step == each.group == 0 and not each.is_from_use):
            passes.append(([], []))
        if each.step < 2:
            passes[-1][each.step].append(each)
    found = []
    for after, before in passes:
        names: list[str | None] = [None, None]
        for step in range(1 + bool(before)) if after is passes[-1][0] else ():
            with contextlib.suppress(KeyError):  # each evaluation replaced the names of the last
                names[step] = (await store.resource(run, "llm", step)).value
        is_whole = all(each.has_ended for each in (*after, *before))
        ended = "finished" if is_whole else "stopped"
        own = state if after is passes[-1][0] and (after[0].is_from_use or not is_whole) else ended
        scores = compared(before, after, options)
        tasks = [] if after[0].is_from_use else task_results(scores, options)
        found.append(Evaluation(names[0], names[1], None, own, scores, tasks))
    return found


async def _has_first_step(store: StoreReader, run: str) -> bool:
    return bool(await store.scan(run, Filter("eval", 0), limit=1))
