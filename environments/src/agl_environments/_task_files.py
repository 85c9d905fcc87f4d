"""Fills a workspace from its task, and makes what a model left there safe to read."""

import os
import shutil
import stat
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from agl import UsageError


def fill(folder: Path, task: Mapping[str, Any], key: str) -> None:
    """The task's value is the path of a folder to copy, or the text of each file by its name."""
    folder.mkdir()
    given = task.get(key) or {}
    if isinstance(given, str) and Path(given).is_dir():
        shutil.copytree(given, folder, symlinks=True, dirs_exist_ok=True)
        for path in _paths_in(folder):
            if path.is_file() and not path.is_symlink():
                path.chmod(path.stat().st_mode | stat.S_IWUSR)
        return
    if not isinstance(given, Mapping):
        fix = "give a folder's path, or an object that maps file names to their text"
        raise UsageError(f"the task's {key!r} is {given!r:.200}, which is no folder: {fix}")
    for name, text in given.items():
        path = (folder / name).resolve()
        if folder not in path.parents or not isinstance(text, str | None):
            raise UsageError(f"the task's {key!r}: {name!r} must be a relative path, with a text")
        if text is not None:  # Parquet gives each row the names of all the others
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text.encode(errors="replace"))


def make_safe(folder: Path, seen_as: Path, readable: Sequence[Path]) -> None:
    """A link could lead the reward to the answers, and a pipe would make it wait for ever."""
    links = []
    for path in _paths_in(folder):
        if path.is_symlink():
            links.append(path)
        elif not (path.is_file() or path.is_dir()):
            path.unlink()
    for link in links:
        if (target := link.readlink()).is_relative_to(seen_as):
            link.unlink()
            link.symlink_to(os.path.relpath(folder / target.relative_to(seen_as), link.parent))
    for link in links:
        target = Path(os.path.realpath(link))
        if not any(map(target.is_relative_to, (folder, *readable))):
            link.unlink()


def _paths_in(folder: Path) -> Iterator[Path]:
    """Opens each folder first: one that cannot be listed may still hold a link."""
    waiting = [folder]
    while waiting:
        (current := waiting.pop()).chmod(current.stat().st_mode | stat.S_IRWXU)
        for path in list(current.iterdir()):
            if not path.is_symlink() and path.is_dir():
                waiting.append(path)
            yield path
