"""Reads text files as editors and spreadsheets save them."""

import io
import json
from pathlib import Path

from agl._contracts.errors import UsageError


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        raise UsageError(f"{path}: no such file") from None
    except OSError as error:
        raise UsageError(f"{path}: cannot be read ({error.strerror})") from None


def read_text(path: Path) -> str:
    data = read_bytes(path)
    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path} line {line}: not UTF-8 text; save the file as UTF-8") from None
    if "\0" in text:
        raise UsageError(f"{path}: not UTF-8 text (it holds NUL bytes); save the file as UTF-8")
    return text
