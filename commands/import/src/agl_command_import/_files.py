"""Streams the records of a JSON, JSONL or Parquet file, each with its place."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import ijson

from agl import UsageError

Records = Iterator[tuple[str, Any]]
_LONGEST_LINE = 2**23  # a longer first line may be the whole export
_CHUNK = 2**16
# Keys under which exports and pages of an API list their records.
_LISTS = ("resourceSpans", "batches", "scopeSpans", "spans", "data", "traces", "runs")
_OPENING = re.compile(rf'\s*(?:\[|\{{\s*"({"|".join(_LISTS)})"\s*:\s*\[)')
_FORMS = "agl import reads JSON, JSONL and Parquet"


def read_records(path: Path) -> Records:
    try:
        with path.open("rb") as file:
            if file.peek(4).startswith(b"PAR1"):
                rows = _parquet(file, path)
            else:
                is_packed = file.peek(2).startswith(b"\x1f\x8b")
                rows = _json(gzip.GzipFile(fileobj=file) if is_packed else file, path)
            for place, row in rows:
                yield from ((place, each) for each in _unwrapped(row))
    except FileNotFoundError:
        raise UsageError(f"{path}: no such file") from None
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise UsageError(f"{path}: cannot be read ({cause})") from None


def _unwrapped(value: Any) -> Iterator[Any]:
    inner = [value.get(key) for key in _LISTS] if isinstance(value, dict) else [value]
    if (listed := next((each for each in inner if isinstance(each, list)), None)) is None:
        yield value
    for each in listed or ():
        yield from _unwrapped(each)


class _Lines:
    """Reads no more than a line at once, so that it knows which line a parser is at."""

    def __init__(self, text: IO[str]) -> None:
        self.number, self._text, self._has_ended = 0, text, True

    def line(self, most: int = -1) -> str:
        if line := self._text.readline(most):
            self.number += self._has_ended
            self._has_ended = line.endswith("\n")
        return line

    def read(self, size: int) -> bytes:
        return self.line(size).encode()


def _json(file: Any, path: Path) -> Records:
    text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]))
    lines = _Lines(text)
    try:
        head = text.read(_LONGEST_LINE).lstrip()
        text.seek(0)
        first, newline, _ = head.partition("\n")
        if head[:1] not in ("", "{", "["):
            raise UsageError(f"{path} line 1: it begins {first[:40]!r}, and {_FORMS}")
        if newline and first.startswith("{") and first.rstrip().endswith("}"):
            while line := lines.line():
                if line.strip():
                    yield (
                        f"{path} line {lines.number}",
                        json.loads(line, parse_constant=lambda _: None),
                    )
        elif head:
            options = {"multiple_values": True, "use_float": True, "buf_size": _CHUNK}
            for count, value in enumerate(ijson.items(lines, _prefix(head), **options), 1):
                yield f"{path} record {count}", value
    except UnicodeError:
        raise UsageError(f"{path}: not UTF-8 text, and {_FORMS}") from None
    except (ValueError, ijson.JSONError, RecursionError) as error:
        raise UsageError(f"{path} line {lines.number}: not valid JSON ({_cause(error)})") from None


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        is_cut = "Unterminated" in error.msg or not error.doc[error.pos :].strip()
        return "cut short" if is_cut else f"{error.msg}, column {error.colno}"
    said = error.args[0] if error.args else ""
    # ijson's later lines quote the file, which may hold a secret.
    first, _, quoted = (
        said.decode(errors="replace") if isinstance(said, bytes) else str(said)
    ).partition("\n")
    if re.search(r"[:,\[] *(NaN|-?Infinity)", quoted):
        return "it holds NaN or Infinity: save it as JSONL"
    return "cut short" if "EOF" in first else first


def _prefix(head: str) -> str:
    """Where the records of one large JSON value are, in ijson's notation."""
    if not (opening := _OPENING.match(head)):
        return ""
    if opening[1] in ("resourceSpans", "batches"):
        return f"{opening[1]}.item.scopeSpans.item.spans.item"
    return f"{opening[1]}.item" if opening[1] else "item"


def _parquet(file: IO[bytes], path: Path) -> Records:
    try:
        import pyarrow.parquet
    except ImportError:
        raise UsageError(f"{path}: reading Parquet needs pyarrow: pip install pyarrow") from None
    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        rows = (row for batch in table.iter_batches(64) for row in batch.to_pylist())
        yield from ((f"{path} row {number}", row) for number, row in enumerate(rows, 1))
    except pyarrow.ArrowException as error:
        raise UsageError(f"{path}: not valid Parquet, or cut short ({error})") from None
