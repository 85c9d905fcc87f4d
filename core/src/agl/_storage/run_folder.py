"""A run folder: its record and its lock."""

import contextlib
import json
import logging
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from agl._contracts.errors import UsageError
from agl._storage.checkpoints import Checkpoints
from agl._storage.versioned_files import FORMAT, naming_failure, read_versioned, write_versioned

logger = logging.getLogger("agl")
RECORD = "run.json"
_LOCK = "run.lock"
_TASKS = "tasks.json"
_SPENT = "spent.json"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.record: dict[str, Any] = {}
        self._is_ours = False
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
            # `agl status` takes the lock for a moment, to see whether the run is alive.
            lock = filelock.FileLock(path / _LOCK).acquire(timeout=0.2)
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
            folder._is_ours = True
            try:
                yield folder
            finally:
                folder._is_ours = False

    @property
    def id(self) -> str:
        return self.record["id"]

    @property
    def store_url(self) -> str:
        return self.record.get("store") or f"sqlite:///{self.path.resolve() / 'store.db'}"

    @property
    def is_in_use(self) -> bool:
        """Takes a tenth of a second if so: another reader may hold the lock for a moment."""
        if self._is_ours or not (self.path / _LOCK).exists():  # locking would create the folder
            return self._is_ours
        try:
            with filelock.FileLock(self.path / _LOCK).acquire(timeout=0.1, poll_interval=0.02):
                return False
        except OSError as error:  # on a read-only disk, no run can be using it
            return isinstance(error, filelock.Timeout)

    @property
    def is_gone(self) -> bool:
        """Whether it has been deleted since it was opened, or holds another run now."""
        return RunFolder(self.path).record.get("id") != self.id

    @property
    def spent(self) -> dict[str, Any]:
        path = self.path / _SPENT
        saved = [self.record.get("spent", {}), *([read_versioned(path)] if path.is_file() else [])]
        return {name: max(each.get(name, 0) for each in saved) for name in ("cost", "tokens")}

    def note_spent(self, cost: float, tokens: int) -> None:
        """Runs after every model call, so it is one small write in place, with no fsync."""
        if not (path := self.path / _SPENT).exists():
            return write_versioned(path, {"cost": cost, "tokens": tokens})
        with naming_failure(path), path.open("r+", encoding="utf-8") as file:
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
