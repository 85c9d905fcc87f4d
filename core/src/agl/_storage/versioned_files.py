"""Small JSON files that carry their format's version, and are replaced whole."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from agl._contracts.errors import AGLError, UsageError, describe

FORMAT = 1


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
    with naming_failure(path):
        partial.write_text(json.dumps({"format": FORMAT, **fields}, indent=2), encoding="utf-8")
        sync(partial)
        partial.replace(path)


@contextlib.contextmanager
def naming_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise AGLError(f"{path} cannot be written ({error.strerror})") from None


def sync(path: Path) -> None:
    if path.is_dir() and os.name != "posix":
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
