"""What each page of the dashboard shows, as JSON. None reads more than a page of rollouts."""

import contextlib
import difflib
import math
import re
from statistics import fmean
from typing import Any

from agl._diagnosis import diagnose
from agl._interfaces import Store
from agl._triplets import blended, read_trajectory
from agl._types import AWAITING_REVIEW, Filter, Message, Rollout, Span, Trajectory

Json = dict[str, Any]
PAGE = 50
_MOST_TASKS = 2000
_SPAN_FIELDS = ("id", "name", "kind", "start", "end", "parent_id", "agent", "error")


async def overview(store: Store, run: str) -> Json:
    history, series = await store.metrics(run), {}
    for step, values in history.items():
        for name, value in values.items():
            if math.isfinite(value):
                line = series.setdefault(name, {"x": [], "y": []})
                line["x"].append(step)
                line["y"].append(value)
    findings = [vars(each) for each in diagnose(history)]
    counts = await store.count(run, "status")
    step = max(history, default=0)
    return {"step": step, "series": series, "diagnosis": findings, "rollouts": counts}


async def rollouts(store: Store, run: str, where: Filter, after: str | None) -> Json:
    found = await store.scan(run, where, after=after, limit=PAGE + 1, backwards=True)
    return {"rows": [_row(blended(each)) for each in found[:PAGE]], "more": len(found) > PAGE}


async def rollout(store: Store, run: str, id: str) -> Json:
    (found,) = await store.rollouts([id])
    trajectory = await read_trajectory(store, found)
    spans = [_span(span) for span in sorted(trajectory.spans, key=lambda span: span.start)]
    attempts = [{"status": a.status, "error": a.error} for a in await store.attempts(id)]
    return _told(trajectory) | {"spans": spans, "attempts": attempts}


async def group(store: Store, run: str, where: Filter) -> Json:
    members = await store.scan(run, where, limit=64)
    return {"members": [_told(await read_trajectory(store, each)) for each in members]}


async def comparison(store: Store, run: str, chosen: int | None) -> Json:
    """The first validation and the last, task by task."""
    steps = [step for step, values in (await store.metrics(run)).items() if "val_reward" in values]
    if len(steps) < 2:
        return {"tasks": []}
    ends = []
    for step in (steps[0], steps[-1]):
        page = await store.scan(run, Filter("val", step), limit=_MOST_TASKS)
        ends.append({r.group: blended(r) for r in page if r.dropped != "interrupted"})
    before, after = ends
    tasks = [
        {"group": n, "task": r.task, "before": before[n].reward, "after": r.reward}
        for n, r in after.items()
        if n in before
    ]
    tasks.sort(key=lambda task: (task["before"] or 0) - (task["after"] or 0))
    if not any(task["group"] == chosen for task in tasks):
        chosen = tasks[0]["group"] if tasks else None
    pair = [_told(await read_trajectory(store, e[chosen])) for e in ends if chosen in e]  # type: ignore[index]
    return {"steps": [steps[0], steps[-1]], "tasks": tasks, "chosen": chosen, "pair": pair}


async def prompts(store: Store, run: str) -> Json:
    history, found = await store.metrics(run), []
    latest = await store.scan(run, limit=1, backwards=True)
    for name in sorted({name for each in latest for name in each.resources} - {"llm"}):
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


async def dropped(store: Store, run: str) -> Json:
    total = sum((await store.count(run, "status")).values())
    return {"reasons": await store.count(run, "dropped"), "total": total}


async def reviews(store: Store, run: str) -> Json:
    held = await store.scan(run, Filter(dropped=AWAITING_REVIEW), limit=1000)
    waiting = [each for each in held if "human_score" not in each.notes]
    shown = [_told(await read_trajectory(store, each)) for each in waiting[:16]]
    return {"waiting": len(waiting), "rollouts": shown}


def _row(rollout: Rollout) -> Json:
    names = ("id", "mode", "step", "group", "task", "status", "reward", "trained", "dropped")
    advantages = rollout.notes.get("advantages") if rollout.trained else None
    advantage = fmean(advantages.values()) if advantages else None
    return {name: getattr(rollout, name) for name in names} | {"advantage": advantage}


def _told(trajectory: Trajectory) -> Json:
    rollout = trajectory.rollout
    advantages = rollout.notes.get("advantages", {}) if rollout.trained else {}
    replies = {id(call.attributes["choices"][0]["message"]): call for call in trajectory.calls}
    messages = []
    for message in trajectory.conversation():
        shown = _message(message)
        if call := replies.get(id(message)):
            choice = call.attributes["choices"][0]
            shown["call"] = {
                "agent": call.agent,
                "trained": call.id in advantages,
                "advantage": advantages.get(call.id),
                "tokens": call.attributes["completion_tokens"],
                "logprobs": choice["logprobs"][:512],
                "cut_off": choice["finish_reason"] == "length",
            }
        messages.append(shown)
    parts = rollout.notes.get("rewards", {})
    return _row(rollout) | {"messages": messages, "error": rollout.error, "parts": parts}


def _message(message: Message) -> Json:
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "".join(part.get("text", f"[{part.get('type')}]") for part in content)
    calls = [call.get("function", {}) for call in message.get("tool_calls") or ()]
    return {"role": message.get("role"), "content": content, "tool_calls": calls}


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
