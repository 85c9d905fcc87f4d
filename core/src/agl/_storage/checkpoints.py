"""A run's checkpoints."""

import contextlib
import logging
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from agl._contracts.errors import AGLError, UsageError, describe
from agl._storage.versioned_files import read_versioned, sync, write_versioned

logger = logging.getLogger("agl")

STATE = "checkpoint.json"


class Checkpoints:
    """One folder for each saved step. Each appears whole or not at all."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.pinned: dict[str, str] = {}
        """What a model's name stood for when the run began."""
        self.latest_kept = 1
        self.always_kept: set[int] = set()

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
                sync(path)
            partial.rename(self.folder(step))
            sync(self._path)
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
        older = self.steps()[: -self.latest_kept] if self.latest_kept > 1 else self.steps()
        for step in set(older) - steps - self.always_kept:
            shutil.rmtree(self.folder(step).rename(self._scratch()))

    def _scratch(self) -> Path:
        shutil.rmtree(self._path / "partial", ignore_errors=True)
        return self._path / "partial"


def check_files(checkpoint: Path, *, needs_all: bool) -> None:
    """Checks file sizes. Without `needs_all`, a file such as the optimizer's may be missing."""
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
