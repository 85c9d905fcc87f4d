"""What the page shows, from the one reading of a run."""

import contextlib
from collections.abc import Iterable
from typing import Any

from agl.plugin import Filter, StoredRun, lessons
from agl_command_report._curve import curve
from agl_command_report._examples import Examples
from agl_command_report._repeating import evaluation_command, training_command

Json = dict[str, Any]


async def contents(run: StoredRun, most_examples: int) -> Json:
    reading, examples = await run.reading(), Examples(run, most_examples)
    results, commands = [], []
    if found := reading.validation:
        labels = [f"{when}, at step {each.step}" for when, each in _passes(found).items()]
        results.append(await _result("Held-out tasks", labels, found, examples))
    if reading.history:
        commands.append(training_command(run))
    for each in reversed(reading.evaluations):
        names = {"Before": f"Baseline {each.baseline or ''}", "After": f"Model {each.model or ''}"}
        labels = [names[when] for when in _passes(each.comparison)]
        title = "Evaluation" + f" on {each.data}" * bool(each.data)
        title += f" ({each.state})" * (each.state != "finished")
        results.append(await _result(title, labels, each.comparison, examples))
        commands += filter(None, [evaluation_command(each)])
    tuned = await _tuned_prompts(run, reading.history)
    return {
        "run": run,
        "reading": reading,
        "results": results,
        "curve": curve(reading.history),
        "prompts": {name: tuned[name] for name in lessons.templates(dict.fromkeys(tuned, ""))},
        "lessons": lessons.by_agent({name: last for name, (_, last) in tuned.items()}),
        "spent": run.folder.spent if run.folder else {},
        "commands": commands,
    }


def _passes(comparison: Any) -> Json:
    """A run's only validation is both its first and its last."""
    before, after = comparison.before, comparison.after
    return ({"Before": before} if before and before.step != after.step else {}) | {"After": after}


async def _result(title: str, labels: list[str], comparison: Any, examples: Examples) -> Json:
    passes = list(_passes(comparison).values())
    is_pair = len(passes) == 2
    return {
        "title": title,
        "labels": labels if is_pair else [labels[0].replace("After, at", "At")],
        "passes": passes,
        "change": comparison.change if is_pair else None,
        "comparison": comparison,
        "moved": await examples.of(comparison) if is_pair else {},
    }


async def _tuned_prompts(run: StoredRun, steps: Iterable[int]) -> dict[str, tuple[str, str]]:
    """The first and the last text of each prompt that changed."""
    latest, found = await run.store.scan(run.id, Filter("train"), limit=1, backwards=True), {}
    for name in sorted({name for each in latest for name in each.resources} - {"llm"}):
        texts = []
        for step in sorted({0, *steps}):
            with contextlib.suppress(KeyError):
                texts.append((await run.store.resource(run.id, name, step)).value)
        if texts and texts[0] != texts[-1]:
            found[name] = texts[0], texts[-1]
    return found
