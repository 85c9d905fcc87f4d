"""Resolves a model's name to its files, even after runs train on, move or are removed."""

import contextlib
import filecmp
import hashlib
import json
import logging
import os
import shutil
from pathlib import Path

from agl._contracts.errors import AGLError, UsageError, describe
from agl._storage.checkpoints import STATE, check_files
from agl._storage.run_folder import RECORD, RunFolder
from agl._storage.versioned_files import read_versioned

logger = logging.getLogger("agl")

# The files that name another model by its path, and under which key.
_LINKS = {"adapter_config.json": "base_model_name_or_path", STATE: "model"}


def resolve_model(model: str) -> str:
    """A run resolves to its latest checkpoint, or to the model that this checkpoint names."""
    if not (located := locate(model)):
        return model
    check_files(located[1], needs_all=False)
    named = read_versioned(located[1] / STATE)["model"]
    return resolve_model(named) if named else str(located[1])


def resolve_prompts(model: str) -> dict[str, str]:
    """The prompts that a run tuned, or was trained with."""
    if not (located := locate(model)):
        return {}
    folder, checkpoint = located
    return folder.record.get("prompts", {}) | read_versioned(checkpoint / STATE)["prompts"]


def resolve_pins(model: str) -> dict[str, str]:
    """What its run's engine pinned, such as the commit of a hub model."""
    return located[0].record.get("pins", {}) if (located := locate(model)) else {}


def trained_on(model: str) -> set[str]:
    """The fingerprints of the tasks that a run, and those that it started from, trained on."""
    return located[0].trained_on if (located := locate(model)) else set()


def pin(folder: RunFolder, model: str) -> str:
    """The model that this run started from. Another run's checkpoint is copied into this run."""
    resumes = bool(folder.checkpoints.steps())
    if resumes and (start := folder.record.get("start")):
        if _fingerprint(start) != folder.record["start_weights"]:
            raise UsageError(
                f"the weights in {start} are not those that {folder.path} started from: restore "
                "them, or start a new --run"
            )
        return start
    if resumes and locate(model):
        logger.warning(
            "%s began before starts were pinned: it goes on from %s as it is now.",
            folder.path,
            model,
        )
    copy = folder.path.resolve() / "checkpoints" / "start"
    try:
        start = _copied(resolve_model(model), copy)
    except OSError as error:
        raise UsageError(f"{model} cannot be copied to {copy} ({describe(error)})") from None
    folder.update(start=start, start_weights=_fingerprint(start))
    return start


def follow_move(folder: RunFolder) -> None:
    """If the run has moved, point its paths at whatever moved with it."""
    old, new = folder.record.get("home"), str(folder.path.resolve())
    if old == new:
        return

    def moved(path: str | None) -> str | None:
        if not (old and path and os.path.isabs(path)):
            return path
        beside = os.path.normpath(os.path.join(new, os.path.relpath(path, old)))
        is_it = os.path.isdir(beside) and (not os.path.isdir(path) or _are_same(path, beside))
        return beside if is_it else path

    for file in _links(folder.path / "checkpoints"):
        _relink(file, moved(_link(file)))
    if settings := folder.record.get("settings"):
        settings["model"] = moved(settings["model"])
    folder.update(home=new, start=moved(folder.record.get("start")))


def base_model(model: str) -> str:
    """The model with which a line of runs began. For any other model, that model."""
    seen = set()
    while model not in seen and (located := locate(model)):
        seen.add(model)
        model = located[0].record.get("settings", {}).get("model", model)
    return model


def locate(model: str) -> tuple[RunFolder, Path] | None:
    """The run and the checkpoint that a model stands for, if it is either."""
    path = Path(model)
    run, _, wanted = model.rpartition("@")
    if run and not os.path.exists(path) and os.path.isfile(Path(run, RECORD)):
        path = _named_checkpoint(RunFolder(Path(run)), wanted)
    is_checkpoint = os.path.isfile(path / STATE)
    if not (is_checkpoint or os.path.isfile(path / RECORD)):
        return None
    folder = RunFolder(path.resolve().parent.parent if is_checkpoint else path)
    if folder.record.get("home") not in (None, str(folder.path.resolve())) and not folder.is_in_use:
        with contextlib.suppress(AGLError, OSError):  # read-only: its paths may still hold
            follow_move(folder)
    if is_checkpoint:
        return folder, path
    if not (steps := folder.checkpoints.steps()):
        raise UsageError(f"{model}: this run has saved no weights")
    return folder, folder.checkpoints.folder(steps[-1])


def _named_checkpoint(folder: RunFolder, wanted: str) -> Path:
    checkpoints, steps = folder.checkpoints, folder.checkpoints.steps()
    if wanted == "last" and steps:
        wanted = str(steps[-1])
    if wanted == "best":
        latest = checkpoints.state(steps[-1]) if steps else {}
        # Runs with stores of format 1 and 2 named it in their latest checkpoint.
        earlier = [] if latest.get("best_score") is None else [latest["best_step"]]
        ranking = [n for n in folder.record.get("best_first", earlier) if n in (0, *steps)]
        if not ranking:
            raise UsageError(f"{folder.path}@best: the run has no validation; train with --val")
        if (wanted := str(ranking[0])) == "0" and 0 not in steps:
            start = folder.record["settings"]["model"]
            raise UsageError(
                f"{folder.path}@best: no validation beat the model it began with, {start}"
            )
    if not (wanted.isdecimal() and int(wanted) in steps):
        kept = ", ".join(map(str, steps)) or "none"
        raise UsageError(
            f"{folder.path}@{wanted}: the steps that it has kept are {kept}. The setting "
            "keep_checkpoints keeps more"
        )
    return checkpoints.folder(int(wanted))


def _copied(model: str, copy: Path) -> str:
    """A checkpoint is copied, by hard links if it can be, and so is any that its adapter needs."""
    if not os.path.isfile(Path(model, STATE)):
        return str(Path(model).resolve()) if os.path.isdir(model) else model
    shutil.rmtree(copy, ignore_errors=True)
    try:
        shutil.copytree(model, copy, copy_function=os.link)
    except OSError:  # another disk
        shutil.rmtree(copy, ignore_errors=True)
        shutil.copytree(model, copy)
    for file in _links(copy):
        if base := _link(file):
            _relink(file, _copied(base, copy.with_name(f"{copy.name}-base")))
    return str(copy)


def _links(folder: Path) -> list[Path]:
    return [file for name in _LINKS for file in folder.rglob(name)]


def _link(file: Path) -> str | None:
    try:
        return json.loads(file.read_bytes()).get(_LINKS[file.name])
    except ValueError as error:
        raise UsageError(f"{file}: damaged ({describe(error)})") from None


def _relink(file: Path, model: str | None) -> None:
    """Writes a new file, since the old one may be a hard link to another run's."""
    if model != _link(file):
        fields = json.loads(file.read_bytes()) | {_LINKS[file.name]: model}
        file.with_suffix(".partial").write_text(json.dumps(fields, indent=2), encoding="utf-8")
        file.with_suffix(".partial").replace(file)


def _are_same(first: str, second: str) -> bool:
    weights = _fingerprint(first) == _fingerprint(second)
    return weights and not filecmp.cmpfiles(first, second, ["config.json"])[1]


def _fingerprint(model: str) -> str:
    """A hash of a local model's weights, from 16 samples of each file."""
    digest = hashlib.sha256()
    for path in sorted(Path(model).glob("*.safetensors")) if os.path.isdir(model) else ():
        with path.open("rb") as file:
            for place in range(16):
                file.seek(path.stat().st_size * place // 16)
                digest.update(file.read(2**14))
    return digest.hexdigest()[:16]
