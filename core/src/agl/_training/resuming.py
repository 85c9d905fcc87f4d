"""Decides whether a command continues the run that a folder holds."""

import hashlib
import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from agl._contracts.errors import UsageError
from agl._contracts.masking import masked_settings
from agl._contracts.options import Options
from agl._contracts.rollouts import Filter, Task
from agl._contracts.store import TrainerStore
from agl._storage.run_folder import RunFolder
from agl._training.plan import Program

logger = logging.getLogger("agl")

_NOT_RECORDED = ("run", "store", "endpoint")  # the last two may hold a key
_MOST_IN_FLIGHT = 10_000


def recorded_settings(options: Sequence[Options]) -> dict[str, Any]:
    settings = {
        key: value for part in options for key, value in part.model_dump(mode="json").items()
    }
    if Path(settings["model"]).exists():
        settings["model"] = str(Path(settings["model"]).resolve())
    return masked_settings({k: v for k, v in settings.items() if k not in _NOT_RECORDED})


def identity(options: Sequence[Options], train: list[Task], val: list[Task]) -> dict[str, Any]:
    data = {"training": _digest(train), "validation": _digest(val)}
    return {"settings": recorded_settings(options), "data": data}


def check_same_run(folder: RunFolder, wanted: dict[str, Any], options: Sequence[Options]) -> None:
    if not (steps := folder.checkpoints.steps()):
        return
    folder.checkpoints.check(steps[-1])
    # The run that it started from may be gone.
    if str(Path(wanted["settings"]["model"]).resolve()) == folder.record["settings"]["model"]:
        wanted["settings"]["model"] = folder.record["settings"]["model"]
    fix = "Use the same, or start a new --run"
    fixed = {key for part in options for key, f in type(part).model_fields.items() if f.frozen}
    for key, (old, new) in changes(folder, wanted).items():
        if key in fixed:
            raise UsageError(f"{folder.path} was started with {key}={old!r}, not {new!r}. {fix}")
    for name, digest in wanted["data"].items():
        if folder.record["data"][name] != digest:
            raise UsageError(
                f"{folder.path} was started on other {name} data. "
                f"To go on from its weights with new data, give --model {folder.path} and a new "
                "--run"
            )


def given_settings(folder: RunFolder, values: Mapping[str, Any]) -> list[str]:
    """The names that this command or an earlier one of the run has set. None unsets one.

    Where the record does not say which were given, all count as given, and so none changes.
    """
    record = folder.record if folder.checkpoints.steps() else {}
    names = {*record.get("given", record.get("settings", ())), *values}
    return sorted(name for name in names if values.get(name, "") is not None)


def code_digests(program: Program | None) -> dict[str, str]:
    """Of the files that hold the agent and its reward, by name. What they import is not covered."""
    targets = (program.agent, program.reward) if program else ()
    paths = [Path(each.rpartition(":")[0]) for each in targets if isinstance(each, str)]
    return {p.name: hashlib.sha256(p.read_bytes()).hexdigest() for p in paths if p.is_file()}


def inputs(program: Program | None, **data: list[Task]) -> dict[str, Any]:
    """The agent and the data, as they are shown to tell two runs apart."""
    found = {
        key: _name(value) for key, value in (vars(program) if program else {}).items() if value
    }
    if digests := code_digests(program):
        found["code"] = ", ".join(f"{name} {digest[:8]}" for name, digest in digests.items())
    for use, tasks in data.items():
        found[f"{use} data"] = f"{_digest(tasks)[:8]}, of size {len(tasks)}" if tasks else None
    return json.loads(json.dumps(masked_settings(found), default=str))


def _name(value: Any) -> Any:
    if not callable(value):
        return value
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{named.__module__}:{named.__qualname__}"


def warn_of_changed_code(folder: RunFolder, program: Program | None) -> None:
    before = folder.record.get("code", {})
    for name, digest in code_digests(program).items():
        if before and before.get(name) != digest:
            logger.warning(
                "%s has changed since this run last trained, so later scores may not compare "
                "with earlier ones.",
                name,
            )


def changes(folder: RunFolder, wanted: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    before = folder.record.get("settings", {})
    return {k: (before[k], v) for k, v in wanted["settings"].items() if before.get(k, v) != v}


async def rewind(store: TrainerStore, run: str, step: int) -> None:
    """Disown all that was done after the checkpoint of this step."""
    await store.rewind(run, step)
    # Rollouts that overlap training begin before the step that uses them.
    recent = await store.scan(run, Filter(mode="train"), limit=_MOST_IN_FLIGHT, backwards=True)
    lost = [
        rollout.id
        for rollout in recent
        if not rollout.dropped and (not rollout.trained or rollout.notes["trained_at"] > step)
    ]
    await store.account(dict.fromkeys(lost, "interrupted"))


def _digest(tasks: list[Task]) -> str:
    return hashlib.sha256(json.dumps(tasks, sort_keys=True).encode()).hexdigest()
