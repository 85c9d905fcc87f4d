"""The versions of each prompt and each list of lessons that a run tuned."""

import contextlib
import difflib
import re
from typing import Any

from agl.plugin import Filter, StoredRun, lessons


async def prompts(run: StoredRun) -> dict[str, Any]:
    store, history, found = run.store, await run.store.metrics(run.id), []
    # An evaluation in the run's folder may use other prompts, or none.
    latest = await store.scan(run.id, Filter("train"), limit=1, backwards=True)
    names = {name: name for each in latest for name in sorted(each.resources) if name != "llm"}
    agents = {name: agent for agent, name in lessons.by_agent(names).items()}
    for name in (*lessons.templates(names), *agents):
        versions, previous = [], None
        for step, values in history.items():
            with contextlib.suppress(KeyError):
                if (text := (await store.resource(run.id, name, step)).value) != previous:
                    diff = _diff(text if previous is None else previous, text)
                    score, previous = values.get("best_reward"), text
                    versions.append({"step": step, "score": score, "text": text, "diff": diff})
        found += [{"name": name, "agent": agents.get(name), "versions": versions}] * bool(versions)
    return {"prompts": found}


def _diff(old: str, new: str) -> list[tuple[str, str]]:
    before, after, pieces = re.findall(r"\s+|\S+", old), re.findall(r"\s+|\S+", new), []
    for kind, a, b, c, d in difflib.SequenceMatcher(None, before, after).get_opcodes():
        pieces.append(("span" if kind == "equal" else "del", "".join(before[a:b])))
        pieces.append(("ins", "".join(after[c:d]) if kind != "equal" else ""))
    return [(tag, text) for tag, text in pieces if text]
