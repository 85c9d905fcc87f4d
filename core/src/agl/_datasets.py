"""Reads tasks from JSONL, JSON, CSV and Parquet files, or takes them from a list."""

import csv
import datetime
import decimal
import io
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from agl._errors import UsageError, describe
from agl._textfiles import read_bytes, read_text
from agl._types import Task

Dataset = str | os.PathLike[str] | Iterable[Mapping[str, Any]]
_Rows = Iterator[tuple[str, Any]]


def load_tasks(source: Dataset, label: str = "the dataset") -> list[Task]:
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        label = str(path)
        if path.suffix.lower() not in _READERS:
            problem = "not a .jsonl, .json, .csv or .parquet file"
            raise UsageError(f"{path}: {problem if path.exists() else 'no such file'}")
        rows = _READERS[path.suffix.lower()](path)
    else:
        rows = _numbered(source)
    tasks = [_task(row, f"{label} {place}") for place, row in rows]
    if not tasks:
        raise UsageError(f"{label}: holds no tasks")
    return tasks


def _task(row: Any, place: str) -> Task:
    if not isinstance(row, Mapping):
        raise UsageError(f"{place}: a task must be a JSON object, not {type(row).__name__}")
    try:
        return json.loads(json.dumps(dict(row), default=_plain, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise UsageError(f"{place}: not representable as JSON ({error})") from None


def _plain(value: Any) -> Any:
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, decimal.Decimal):
        return str(value)
    if hasattr(value, "tolist"):  # NumPy's scalars and arrays
        return value.tolist()
    raise TypeError(f"it holds a value of type {type(value).__name__}")


def _numbered(rows: Iterable[Any]) -> _Rows:
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        before, after = text[: error.pos].rstrip(), text[error.pos :].strip()
        trailing = (before.endswith(",") and after[:1] in ("}", "]")) or after == ","
        cause = "trailing comma" if trailing else f"{error.msg}, column {error.colno}"
        line = first_line + error.lineno - 1
        raise UsageError(f"{path} line {line}: not valid JSON ({cause})") from None


def _jsonl(path: Path) -> _Rows:
    # Not splitlines(): a JSON string may hold U+2028 and its like.
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            yield f"line {number}", _parse_json(line, path, number)


def _json(path: Path) -> _Rows:
    rows = _parse_json(read_text(path), path)
    if not isinstance(rows, list):
        raise UsageError(f"{path}: must hold a list of tasks, not one {type(rows).__name__}")
    return _numbered(rows)


def _csv(path: Path) -> _Rows:
    text = read_text(path)
    header_line = next((line for line in text.split("\n") if line.strip()), "")
    if header_line.lower().startswith("sep=") and len(header_line) == 5:  # Excel's hint
        delimiter, text = header_line[4], text.replace(header_line, "", 1)
    else:
        delimiter = max(",;\t|", key=lambda d: len(next(csv.reader([header_line], delimiter=d))))
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    spaced = f"{delimiter} " in header_line  # then the rows are written that way too
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, skipinitialspace=spaced, strict=True
    )
    try:
        rows = [(reader.line_num, row) for row in reader if any(cell.strip() for cell in row)]
    except csv.Error as error:
        raise UsageError(f"{path} line {reader.line_num}: not valid CSV ({error})") from None
    if not rows:
        return
    (header_at, header), *records = rows
    header = [name.strip() for name in header]
    advice = "the first row must name every column, with no title above it"
    if len(header) == 1 and records and all(_has_other_delimiter(row) for _, row in records):
        raise UsageError(f"{path} line {header_at}: one column name, but rows of several; {advice}")
    for name in header:
        if name and header.count(name) > 1:
            raise UsageError(f"{path} line {header_at}: two columns are named {name!r}")
    for line, row in records:
        if len(row) < len(header) and any(header[len(row) :]):
            raise UsageError(f"{path} line {line}: {len(row)} fields for {len(header)} columns")
        for column, cell in enumerate(row):
            if cell.strip() and (column >= len(header) or not header[column]):
                raise UsageError(f"{path} line {line}: field {column + 1} has no name; {advice}")
        yield f"line {line}", {name: cell for name, cell in zip(header, row, strict=False) if name}


def _has_other_delimiter(row: list[str]) -> bool:
    return len(row) == 1 and (";" in row[0].rstrip(";") or "\t" in row[0])


def _parquet(path: Path) -> _Rows:
    data = read_bytes(path)
    try:
        import pyarrow.parquet
    except ImportError:
        raise UsageError(f"{path}: reading Parquet needs pyarrow: pip install pyarrow") from None
    try:
        return _numbered(pyarrow.parquet.ParquetFile(io.BytesIO(data)).read().to_pylist())
    except (pyarrow.ArrowException, OSError) as error:
        raise UsageError(f"{path}: not valid Parquet ({describe(error)})") from None


_READERS: dict[str, Callable[[Path], _Rows]] = {
    ".jsonl": _jsonl,
    ".ndjson": _jsonl,
    ".json": _json,
    ".csv": _csv,
    ".tsv": _csv,
    ".parquet": _parquet,
}
