"""A run folder: its record, its lock and its checkpoints."""

import contextlib
import json
import logging
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from agl._errors import AGLError, UsageError, describe

logger = logging.getLogger("agl")

FORMAT = 1
RECORD = "run.json"
STATE = "checkpoint.json"
_LOCK = "run.lock"
_TASKS = "tasks.json"
_SPENT = "spent.json"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.record: dict[str, Any] = {}
        if (path / RECORD).is_file():
            self.record = read_versioned(path / RECORD)

    @classmethod
    def existing(cls, path: Path) -> "RunFolder":
        folder = cls(path)
        if not folder.record:
            problem = f"not a run folder (it has no {RECORD})" if path.exists() else "no such run"
            raise UsageError(f"{path}: {problem}")
        return folder

    @classmethod
    @contextlib.contextmanager
    def locked(cls, path: Path) -> Iterator["RunFolder"]:
        """Create the folder if need be, and hold it against any other run."""
        try:
            path.mkdir(parents=True, exist_ok=True)
            if any(path.iterdir()) and not any((path / n).exists() for n in (_LOCK, RECORD)):
                raise UsageError(f"{path} holds other files: give --run a new or empty folder")
            lock = filelock.FileLock(path / _LOCK).acquire(
                timeout=0.2
            )  # `agl status` may be looking
        except filelock.Timeout:
            raise UsageError(
                f"another run is using {path}: wait, or choose another --run"
            ) from None
        except OSError as error:
            raise UsageError(f"{path}: cannot be a run folder ({error.strerror})") from None
        with lock:
            folder = cls(path)
            if not folder.record and (folder.checkpoints.steps() or (path / "store.db").exists()):
                raise UsageError(
                    f"{path}: its {RECORD} is missing; restore it, or start a new --run"
                )
            if not folder.record:
                folder.update(id=secrets.token_hex(8))
            yield folder

    @property
    def id(self) -> str:
        return self.record["id"]

    @property
    def store_url(self) -> str:
        return self.record.get("store") or f"sqlite:///{self.path.resolve() / 'store.db'}"

    @property
    def is_in_use(self) -> bool:
        try:
            with filelock.FileLock(self.path / _LOCK, timeout=0):
                return False
        except OSError as error:  # on a read-only disk, no run can be using it
            return isinstance(error, filelock.Timeout)

    @property
    def spent(self) -> dict[str, Any]:
        path = self.path / _SPENT
        saved = [self.record.get("spent", {}), *([read_versioned(path)] if path.is_file() else [])]
        return {name: max(each.get(name, 0) for each in saved) for name in ("cost", "tokens")}

    def note_spent(self, cost: float, tokens: int) -> None:
        """After every call, so it is one small write in place, which outlasts the process."""
        if not (path := self.path / _SPENT).exists():
            return write_versioned(path, {"cost": cost, "tokens": tokens})
        with _writing(path), path.open("r+", encoding="utf-8") as file:
            file.write(json.dumps({"format": FORMAT, "cost": cost, "tokens": tokens}).ljust(128))

    def check_whole(self) -> None:
        for name in (RECORD, *(() if self.record.get("store") else ("store.db",))):
            if not (self.path / name).is_file():
                raise UsageError(
                    f"{self.path}: its {name} is missing; restore it, or start a new --run"
                )

    def update(self, **fields: Any) -> None:
        self.record |= fields
        write_versioned(self.path / RECORD, self.record)

    @property
    def trained_on(self) -> set[str]:
        path = self.path / _TASKS
        return set(read_versioned(path)["fingerprints"]) if path.is_file() else set()

    def note_trained_on(self, fingerprints: set[str]) -> None:
        write_versioned(self.path / _TASKS, {"fingerprints": sorted(fingerprints)})


class Checkpoints:
    """One folder for each saved step. Each appears whole or not at all."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.pinned: dict[str, str] = {}
        """What a model's name stood for when the run began."""

    def folder(self, step: int) -> Path:
        return self._path / f"step-{step:06d}"

    def steps(self) -> list[int]:
        names = (path.name.removeprefix("step-") for path in self._path.glob("step-*"))
        return sorted(int(name) for name in names if name.isdigit())

    def state(self, step: int) -> dict[str, Any]:
        return read_versioned(self.folder(step) / STATE)["state"]

    def check(self, step: int) -> None:
        check_files(self.folder(step), needs_all=True)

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
        try:
            self._path.mkdir(exist_ok=True)
            partial.mkdir()
            yield partial
            model = model and self.pinned.get(model, model)
            if model and Path(model).exists():
                model = str(Path(model).resolve())
            files = (path for path in partial.rglob("*") if path.is_file())
            sizes = {path.relative_to(partial).as_posix(): path.stat().st_size for path in files}
            result = {"model": model, "prompts": dict(prompts or {}), "sizes": sizes}
            write_versioned(partial / STATE, {"step": step, "state": state, **result})
            for path in partial.rglob("*"):
                _sync(path)
            partial.rename(self.folder(step))
            _sync(self._path)
        except Exception as error:  # each library has its own kind for a full disk
            self._scratch()
            logger.debug("The checkpoint failed", exc_info=True)
            if isinstance(error, AGLError):
                raise
            raise AGLError(
                f"{self.folder(step)} could not be saved ({describe(error)}). Earlier checkpoints "
                "are whole: if the disk is full, make room and repeat the command"
            ) from error

    def keep_only(self, steps: set[int]) -> None:
        for step in set(self.steps()) - steps:
            shutil.rmtree(self.folder(step).rename(self._scratch()))

    def _scratch(self) -> Path:
        shutil.rmtree(self._path / "partial", ignore_errors=True)
        return self._path / "partial"


def check_files(checkpoint: Path, *, needs_all: bool) -> None:
    """One that only serves as a model may have been rid of its optimizer."""
    for name, size in read_versioned(checkpoint / STATE).get("sizes", {}).items():
        if not (path := checkpoint / name).is_file():
            problem = needs_all and "is missing"
        else:  # a config may be edited
            problem = (
                path.suffix != ".json" and path.stat().st_size != size and f"is not {size} bytes"
            )
        if problem:
            raise UsageError(
                f"{checkpoint} is damaged: {name} {problem}; restore it, or remove the folder"
            )


def read_versioned(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_text(encoding="utf-8"))
        version = fields["format"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{path}: damaged, or not AGL's ({describe(error)})") from None
    if version != FORMAT:
        raise UsageError(f"{path}: format {version}, but this AGL reads {FORMAT}; upgrade it")
    return fields


def write_versioned(path: Path, fields: dict[str, Any]) -> None:
    partial = path.with_suffix(".partial")
    with _writing(path):
        partial.write_text(json.dumps({"format": FORMAT, **fields}, indent=2), encoding="utf-8")
        _sync(partial)
        partial.replace(path)


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise AGLError(f"{path} cannot be written ({error.strerror})") from None


def _sync(path: Path) -> None:
    if path.is_dir() and os.name != "posix":
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
