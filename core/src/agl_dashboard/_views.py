"""What each page of the dashboard shows, as JSON. Every figure comes from the run's reading."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from agl.plugin import Filter, Rollout, RunState
from agl_dashboard._listing import Search
from agl_dashboard._runs import ShownRun
from agl_dashboard._transcripts import Json, details, opening, row, transcript

T = TypeVar("T")
_PAGE = 50
_MOST_OVERLAID = 6
_KINDS_FIRST = ("fixed", "broken", "newly_failed", "wrong")


async def overview(run: ShownRun) -> Json:
    reading = await run.reading()
    return reading.summary() | {"series": _series(reading.history)}


async def overlay(listed: Mapping[str, ShownRun], chosen: list[str]) -> Json:
    """Several runs' curves and scores, and what differs in how they were started."""
    runs = {key: listed[key] for key in chosen if key in listed} or listed
    runs = dict(list(runs.items())[:_MOST_OVERLAID])
    given = [{**run.inputs, **run.settings} for run in runs.values()]
    rows = {name: [each.get(name) for each in given] for own in given for name in own}
    return {
        "shown": [await overview(run) | {"key": key} for key, run in runs.items()],
        "most": _MOST_OVERLAID,
        "differences": [[name, own] for name, own in rows.items() if own.count(own[0]) < len(own)],
        "without_inputs": [key for key, run in runs.items() if not run.inputs],
    }


async def rollouts(run: ShownRun, now: RunState, search: Search, page: int) -> Json:
    counts = await now.count(run.store, run.id)
    if search == Search() and not page:  # the default page needs no index
        found = await run.store.scan(run.id, limit=_PAGE, backwards=True)
        paging = {"page": 0, "size": _PAGE, "total": sum(counts.rollouts.values())}
    else:
        listed, paging = _paged(await run.listing.find(search, now), page)
        found = await run.store.rollouts([each.id for each in listed]) if listed else []
    rows = [
        row(each, now) | {"opening": each.is_from_use and opening(await run.trajectory(each))}
        for each in found
    ]
    return {"rows": rows, "paging": paging, "dropped": counts.dropped, "failures": counts.failures}


async def rollout(run: ShownRun, now: RunState, id: str) -> Json:
    (found,) = await run.store.rollouts([id])
    if found.run != run.id:
        raise KeyError(f"no rollout {id} in this run")
    trajectory = await run.trajectory(found)
    attempts = [{"status": a.status, "error": a.error} for a in await run.store.attempts(id)]
    return transcript(trajectory, now) | details(trajectory, now) | {"attempts": attempts}


async def group(run: ShownRun, now: RunState, search: Search, page: int) -> Json:
    where, members = Filter(search.mode, search.step, search.group), list[Rollout]()
    while more := await run.store.scan(run.id, where, after=members[-1].id if members else None):
        members += more
    rewards = {each.id: now.result_of(each).reward for each in members}
    members.sort(key=lambda each: (rewards[each.id] is None, -(rewards[each.id] or 0)))
    shown, paging = _paged(members, page)
    read = [transcript(await run.trajectory(each), now) for each in shown]
    return {"members": read, "paging": paging}


async def tasks(
    run: ShownRun, now: RunState, source: str | None, kind: str | None, task: int | None, page: int
) -> Json:
    """The held-out tasks of one `source`: "validation", or an evaluation's number."""
    reading = await run.reading()
    sources = {"validation": reading.validation_tasks}
    sources |= {str(n): each.tasks for n, each in reversed(list(enumerate(reading.evaluations)))}
    if not (sources := {name: results for name, results in sources.items() if results}):
        return {"sources": []}
    results = sources[source := source if source and source in sources else next(iter(sources))]
    ordered = sorted(
        (each for each in results if not kind or kind in each.kinds),
        key=lambda each: ([k not in each.kinds for k in _KINDS_FIRST], -abs(each.change or 0)),
    )
    shown, paging = _paged(ordered, page)
    chosen = results[task] if task is not None and task < len(results) else next(iter(shown), None)
    sides = filter(None, (chosen.before, chosen.after) if chosen else ())
    return reading.summary() | {
        "sources": list(sources),
        "source": source,
        "tasks": [_task_row(each, now) for each in shown],
        "paging": paging,
        "chosen": chosen and chosen.index,
        "pair": [transcript(await run.trajectory(each.rollout), now) for each in sides],
    }


async def dropped(run: ShownRun, now: RunState) -> Json:
    return dataclasses.asdict(await now.count(run.store, run.id))


async def image(run: ShownRun, reference: str) -> Json:
    return {"url": await run.image(reference)}


def _paged(items: Sequence[T], page: int) -> tuple[Sequence[T], Json]:
    """A page beyond the end is the last."""
    page = min(page, max(len(items) - 1, 0) // _PAGE)
    return items[page * _PAGE :][:_PAGE], {"page": page, "size": _PAGE, "total": len(items)}


def _task_row(result: Any, now: RunState) -> Json:
    means = {"before": result.before and result.before.mean, "after": result.after.mean}
    own = {"index": result.index, "change": result.change, "kinds": result.kinds}
    return row(result.after.rollout, now) | means | own


def _series(history: Mapping[int, Mapping[str, float]]) -> Json:
    series: Json = {}
    for step, values in history.items():
        for name, value in values.items():
            if math.isfinite(value):
                line = series.setdefault(name, {"x": [], "y": []})
                line["x"].append(step)
                line["y"].append(value)
    return series
