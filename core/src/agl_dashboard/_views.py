"""What each page of the dashboard shows, as JSON."""

import contextlib
import difflib
import math
import re
from collections.abc import Mapping
from statistics import fmean
from typing import Any

from agl.plugin import Filter, Message, Rollout, Span, Trajectory, lessons, return_of
from agl_dashboard._listing import AWAITING_REVIEW, Search
from agl_dashboard._runs import ShownRun

Json = dict[str, Any]
PAGE = 50
_MOST_TASKS = 2000
_MOST_OVERLAID = 6
_SPAN_FIELDS = ("id", "name", "kind", "start", "end", "parent_id", "agent", "error")


async def overview(run: ShownRun) -> Json:
    reading = await run.reading()
    return reading.summary() | {"series": _series(reading.history)}


async def overlay(listed: Mapping[str, ShownRun], chosen: list[str]) -> Json:
    """Several runs' curves, and the settings in which they differ."""
    runs = {key: listed[key] for key in (chosen or list(listed))[:_MOST_OVERLAID]}
    names = dict.fromkeys(name for run in runs.values() for name in run.settings)
    settings = {name: [run.settings.get(name) for run in runs.values()] for name in names}
    return {
        "series": {key: _series(await run.store.metrics(run.id)) for key, run in runs.items()},
        "settings": {k: row for k, row in settings.items() if row.count(row[0]) < len(row)},
    }


async def rollouts(run: ShownRun, search: Search, page: int) -> Json:
    if search == Search() and not page:  # the default page needs no index
        found = await run.store.scan(run.id, limit=PAGE, backwards=True)
        total = sum((await run.store.count(run.id, "status")).values())
    else:
        rows = await run.listing.find(search)
        ids = [row.id for row in rows[page * PAGE :][:PAGE]]
        found, total = await run.store.rollouts(ids) if ids else [], len(rows)
    return {"rows": [_row(each.blended()) for each in found], "total": total, "size": PAGE}


async def rollout(run: ShownRun, id: str) -> Json:
    (found,) = await run.store.rollouts([id])
    trajectory = await run.trajectory(found)
    spans = [_span(span) for span in sorted(trajectory.spans, key=lambda span: span.start)]
    attempts = [{"status": a.status, "error": a.error} for a in await run.store.attempts(id)]
    return _transcript(trajectory) | {"spans": spans, "attempts": attempts}


async def group(run: ShownRun, where: Filter) -> Json:
    members = await run.store.scan(run.id, where, limit=64)
    return {"members": [_transcript(await run.trajectory(each)) for each in members]}


async def comparison(run: ShownRun, chosen: int | None, evaluation: int | None) -> Json:
    """Before and after, for one evaluation. By default, the validations or the last baseline."""
    reading = await run.reading()
    summary, evaluations = reading.summary(), reading.evaluations
    paired = [n for n, each in enumerate(evaluations) if each.comparison.before]
    if evaluation is None and not summary["before"]:
        evaluation = max(paired, default=None)
    if evaluation in paired:
        found, about = evaluations[evaluation].comparison, summary["evaluations"][evaluation]
        scores = {"before": about["baseline_score"], "after": about["score"]}
        labels = ["Baseline", "Model"]
    elif (found := reading.validation) and found.before and summary["before"]:
        scores = {name: summary[name] for name in ("before", "after")}
        labels = [f"Before, at step {found.before.step}", f"After, at step {found.after.step}"]
    else:
        return {"tasks": []}
    before, after, moved = found.before, found.after, found.moved
    assert before
    tasks: list[Json] = []
    for each, old, new in zip(after.rollouts, before.returns, after.returns, strict=False):
        change = None if old is None or new is None else (new - old) * (len(tasks) in moved)
        tasks.append(
            {"group": len(tasks), "task": each.task, "before": old, "after": new, "change": change}
        )
    if chosen is None or chosen >= len(tasks):
        chosen = max(range(len(tasks)), key=lambda n: tasks[n]["change"] or 0)
    tasks.sort(key=lambda task: (not task["change"], -(task["change"] or 0)))
    pair = [_transcript(await run.trajectory(each.rollouts[chosen])) for each in (before, after)]
    fixed = sum(new > old for old, new in moved.values())
    shown = {"tasks": tasks[:_MOST_TASKS], "chosen": chosen, "pair": pair, "labels": labels}
    change = found.change and vars(found.change)
    return shown | scores | {"change": change, "fixed": fixed, "broken": len(moved) - fixed}


_NO_PROMPTS = {"llm", "agl.judge", lessons.OPENINGS}


async def prompts(shown: ShownRun) -> Json:
    store, run = shown.store, shown.id
    history, found = await store.metrics(run), []
    latest = await store.scan(run, limit=1, backwards=True)
    for name in sorted({name for each in latest for name in each.resources} - _NO_PROMPTS):
        versions, previous = [], None
        for step, values in history.items():
            with contextlib.suppress(KeyError):
                if (text := (await store.resource(run, name, step)).value) != previous:
                    diff = _diff(text if previous is None else previous, text)
                    versions.append(
                        {"step": step, "score": values.get("best_reward"), "diff": diff}
                    )
                    previous = text
        found.append({"name": name, "versions": versions})
    return {"prompts": found}


async def dropped(run: ShownRun) -> Json:
    counts = (await run.reading()).counts
    return {"reasons": counts.dropped, "total": sum(counts.rollouts.values())}


async def reviews(run: ShownRun) -> Json:
    held = await run.store.scan(run.id, Filter(dropped=AWAITING_REVIEW), limit=1000)
    waiting = [each for each in held if not (each.earnings.human_scores or each.earnings.fault)]
    scored = [each for each in held if each.earnings.human_scores]
    order = {each.id: place for place, each in enumerate(held)}

    async def transcripts(rollouts: list[Rollout]) -> list[Json]:
        read = [_transcript(await run.trajectory(each)) for each in rollouts]
        return [each | {"place": order[each["id"]]} for each in read]

    return {
        "waiting": len(waiting),
        "rollouts": await transcripts(waiting[:16]),
        "scored": await transcripts(scored[-32:]),
    }


async def image(run: ShownRun, reference: str) -> Json:
    return {"url": await run.image(reference)}


def _series(history: Mapping[int, Mapping[str, float]]) -> Json:
    series: Json = {}
    for step, values in history.items():
        for name, value in values.items():
            if math.isfinite(value):
                line = series.setdefault(name, {"x": [], "y": []})
                line["x"].append(step)
                line["y"].append(value)
    return series


def _row(rollout: Rollout) -> Json:
    names = ("id", "mode", "step", "group", "task", "status", "trained", "dropped")
    advantages = rollout.notes.get("advantages") if rollout.trained else None
    advantage = fmean(advantages.values()) if advantages else None
    return {name: getattr(rollout, name) for name in names} | {
        "reward": return_of(rollout),
        "advantage": advantage,
    }


def _transcript(trajectory: Trajectory) -> Json:
    rollout = trajectory.rollout
    advantages = rollout.notes.get("advantages", {}) if rollout.trained else {}
    replies = {id(call.model_call["choices"][0]["message"]): call for call in trajectory.calls}
    messages = []
    for message in trajectory.conversation():
        shown = _message(message)
        if call := replies.get(id(message)):
            choice = call.model_call["choices"][0]
            shown["call"] = {
                "agent": call.agent,
                "trained": call.id in advantages,
                "advantage": advantages.get(call.id),
                "tokens": call.model_call["completion_tokens"],
                "logprobs": choice["logprobs"][:512],
                "cut_off": choice["finish_reason"] == "length",
            }
        messages.append(shown)
    parts, given = rollout.earnings.parts, rollout.earnings.human_scores
    scores = {"human_score": given[-1] if given else None, "earlier_scores": given[:-1]}
    return _row(rollout) | scores | {"messages": messages, "error": rollout.error, "parts": parts}


def _message(message: Message) -> Json:
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "".join(map(_part, content))
    calls = [call.get("function", {}) for call in message.get("tool_calls") or ()]
    return {
        "role": message.get("role"),
        "content": content,
        "thought": message.get("reasoning_content"),
        "tool_calls": calls,
    }


def _part(part: Json) -> str:
    """The page shows an image in the place of its reference or its data URL."""
    if part.get("type") != "image_url":
        return part.get("text") or f"[{part.get('type')}]" * ("text" not in part)
    given = part.get("image_url")
    url = str(given.get("url") if isinstance(given, dict) else given)
    return f"{url} " if url.startswith(("agl-image:", "data:image/")) else f"[image {url[:200]}]"


def _span(span: Span) -> Json:
    details = span.attributes
    if span.kind == "model":
        details = {k: details[k] for k in ("prompt_tokens", "completion_tokens", "policy_version")}
    return {name: getattr(span, name) for name in _SPAN_FIELDS} | {"attributes": details}


def _diff(old: str, new: str) -> list[tuple[str, str]]:
    before, after, pieces = re.findall(r"\s+|\S+", old), re.findall(r"\s+|\S+", new), []
    for kind, a, b, c, d in difflib.SequenceMatcher(None, before, after).get_opcodes():
        pieces.append(("span" if kind == "equal" else "del", "".join(before[a:b])))
        pieces.append(("ins", "".join(after[c:d]) if kind != "equal" else ""))
    return [(tag, text) for tag, text in pieces if text]
