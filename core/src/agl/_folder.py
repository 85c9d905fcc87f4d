"""A run folder: its record, its lock and its checkpoints."""

import contextlib
import json
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from agl._errors import UsageError, describe

FORMAT = 1
_RECORD = "run.json"
_STATE = "checkpoint.json"
_LOCK = "run.lock"
_TASKS = "tasks.json"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.record: dict[str, Any] = {}
        if (path / _RECORD).is_file():
            self.record = _read_versioned(path / _RECORD)

    @classmethod
    def existing(cls, path: Path) -> "RunFolder":
        folder = cls(path)
        if not folder.record:
            problem = f"not a run folder (it has no {_RECORD})" if path.exists() else "no such run"
            raise UsageError(f"{path}: {problem}")
        return folder

    @classmethod
    @contextlib.contextmanager
    def locked(cls, path: Path) -> Iterator["RunFolder"]:
        """Create the folder if need be, and hold it against any other run."""
        try:
            path.mkdir(parents=True, exist_ok=True)
            if any(path.iterdir()) and not any((path / n).exists() for n in (_LOCK, _RECORD)):
                raise UsageError(f"{path} holds other files: give --run a new or empty folder")
            lock = filelock.FileLock(path / _LOCK).acquire(timeout=0)
        except filelock.Timeout:
            raise UsageError(
                f"another run is using {path}: wait, or choose another --run"
            ) from None
        except OSError as error:
            raise UsageError(f"{path}: cannot be a run folder ({error.strerror})") from None
        with lock:
            folder = cls(path)
            if not folder.record:
                folder.update(id=secrets.token_hex(8))
            yield folder

    @property
    def id(self) -> str:
        return self.record["id"]

    @property
    def store_url(self) -> str:
        return self.record.get("store") or f"sqlite:///{self.path.resolve() / 'store.db'}"

    def update(self, **fields: Any) -> None:
        self.record |= fields
        _write_versioned(self.path / _RECORD, self.record)

    def note_trained_on(self, fingerprints: set[str]) -> None:
        _write_versioned(self.path / _TASKS, {"fingerprints": sorted(fingerprints)})


class Checkpoints:
    """One folder for each saved step. Each appears whole or not at all."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def folder(self, step: int) -> Path:
        return self._path / f"step-{step:06d}"

    def steps(self) -> list[int]:
        names = (path.name.removeprefix("step-") for path in self._path.glob("step-*"))
        return sorted(int(name) for name in names if name.isdigit())

    def state(self, step: int) -> dict[str, Any]:
        return _read_versioned(self.folder(step) / _STATE)["state"]

    @contextlib.contextmanager
    def writing(
        self,
        step: int,
        state: dict[str, Any],
        *,
        model: str | None = None,
        prompts: Mapping[str, str] | None = None,
    ) -> Iterator[Path]:
        """Yield a folder to fill. It becomes the step's checkpoint, with `state`, on success.

        One that holds no weights names its `model`. With `--model RUN`, the agent gets `prompts`.
        """
        partial = self._scratch()
        partial.mkdir(parents=True)
        yield partial
        if model and Path(model).exists():
            model = str(Path(model).resolve())
        result = {"model": model, "prompts": dict(prompts or {})}
        _write_versioned(partial / _STATE, {"step": step, "state": state, **result})
        for path in partial.rglob("*"):
            _sync(path)
        partial.rename(self.folder(step))
        _sync(self._path)

    def keep_only(self, steps: set[int]) -> None:
        for step in set(self.steps()) - steps:
            shutil.rmtree(self.folder(step).rename(self._scratch()))

    def _scratch(self) -> Path:
        shutil.rmtree(self._path / "partial", ignore_errors=True)
        return self._path / "partial"


def _located(model: str) -> tuple[RunFolder, Path] | None:
    """The run and the checkpoint that a model stands for, if it is either."""
    path = Path(model)
    if os.path.isfile(path / _STATE):
        return RunFolder(path.resolve().parent.parent), path
    if not os.path.isfile(path / _RECORD):
        return None
    folder = RunFolder(path)
    if not (steps := folder.checkpoints.steps()):
        raise UsageError(f"{model}: this run has saved no weights")
    return folder, folder.checkpoints.folder(steps[-1])


def resolve_model(model: str) -> str:
    """A run folder stands for its latest checkpoint, and that for its weights or its model."""
    if not (located := _located(model)):
        return model
    named = _read_versioned(located[1] / _STATE)["model"]
    return resolve_model(named) if named else str(located[1])


def resolve_prompts(model: str) -> dict[str, str]:
    """Those that a run tuned, or was trained with."""
    if not (located := _located(model)):
        return {}
    folder, checkpoint = located
    return folder.record.get("prompts", {}) | _read_versioned(checkpoint / _STATE)["prompts"]


def trained_on(model: str) -> set[str]:
    """The fingerprints of the tasks that a run, and those that it started from, trained on."""
    located = _located(model)
    path = located and located[0].path / _TASKS
    return set(_read_versioned(path)["fingerprints"]) if path and path.is_file() else set()


def _read_versioned(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_text(encoding="utf-8"))
        version = fields["format"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{path}: damaged, or not AGL's ({describe(error)})") from None
    if version != FORMAT:
        raise UsageError(f"{path}: format {version}, but this AGL reads {FORMAT}; upgrade it")
    return fields


def _write_versioned(path: Path, fields: dict[str, Any]) -> None:
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps({"format": FORMAT, **fields}, indent=2), encoding="utf-8")
    _sync(partial)
    partial.replace(path)


def _sync(path: Path) -> None:
    if path.is_dir() and os.name != "posix":
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
