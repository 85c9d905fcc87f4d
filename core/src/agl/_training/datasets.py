"""Reads tasks from JSONL, JSON, CSV, Excel and Parquet files, a list or a table."""

import dataclasses
import datetime
import decimal
import enum
import io
import json
import math
import os
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from agl._contracts.errors import UsageError, describe, suggest
from agl._contracts.rollouts import Task
from agl._training.csv_files import read_csv
from agl._training.dataset_images import embedded, read_paths
from agl._training.excel_files import read_excel
from agl._training.text_files import read_bytes, read_text

Dataset = str | os.PathLike[str] | Iterable[Mapping[str, Any]]
_Rows = Iterator[tuple[str, Any]]
_MAX_DEPTH = 200


def load_tasks(
    source: Dataset, label: str = "the dataset", image_columns: Sequence[str] = ()
) -> list[Task]:
    folder = Path()
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        label, folder = str(path), path.parent
        if sheet := re.fullmatch(r"(?is)(.*\.xlsx)#(.*)", path.name):
            rows = read_excel(path.with_name(sheet[1]), sheet[2])
        elif path.suffix.lower() in _READERS:
            rows = _READERS[path.suffix.lower()](path)
        else:
            problem = "not a .jsonl, .json, .csv, .xlsx or .parquet file; save or export it as one"
            raise UsageError(f"{path}: {problem if path.exists() else 'no such file'}")
    else:
        rows = _numbered(_records(source, label))
    placed = [(place, _task(row, f"{label} {place}")) for place, row in rows]
    if not placed:
        raise UsageError(f"{label}: holds no tasks")
    for column in image_columns:
        _read_images(placed, column, folder, label)
    return [task for _, task in placed]


def _read_images(placed: list[tuple[str, Task]], column: str, folder: Path, label: str) -> None:
    if column not in (known := {key for _, task in placed for key in task}):
        raise UsageError(f"{label}: image_columns names {column!r}; {suggest(column, known)}")
    read: dict[str, Any] = {}  # so that tasks with one image share one copy
    for place, task in placed:
        try:
            if isinstance(value := task.get(column), str):
                task[column] = read[value] = read.get(value) or read_paths(value, folder)
            elif value:
                task[column] = read_paths(value, folder)
        except ValueError as error:
            raise UsageError(f"{label} {place}: the image in {column!r}, {error}") from None


def _records(source: Any, label: str) -> Iterable[Any]:
    if hasattr(source, "to_pylist"):  # Arrow
        return source.to_pylist()
    if hasattr(source, "to_dicts"):  # Polars
        return source.to_dicts()
    if hasattr(source, "itertuples"):  # pandas
        if not source.columns.is_unique:
            raise UsageError(f"{label}: two columns have one name")
        return source.to_dict("records")
    if isinstance(source, Mapping) or not (
        hasattr(source, "__iter__") or hasattr(source, "__getitem__")
    ):
        keys = f" with the keys {list(source)!r:.100}" if isinstance(source, Mapping) else ""
        raise UsageError(
            f"{label} is a {type(source).__name__}{keys}: give a path, a list of tasks, a "
            'DataFrame or one split, such as dataset["train"]'
        )
    return source


def _task(row: Any, place: str) -> Task:
    if not isinstance(row := _unwrapped(row), Mapping):
        raise UsageError(f"{place}: a task must be a JSON object, not {type(row).__name__}")
    task = {}
    for column, value in row.items():
        try:
            task |= json.loads(json.dumps({column: _plain(value, _MAX_DEPTH)}))
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"{place}: {column!r} is not representable as JSON ({error})"
            ) from None
    return task


def _unwrapped(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump()
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value._asdict() if hasattr(value, "_asdict") else value


def _plain(value: Any, depth: int) -> Any:
    if not depth:
        raise ValueError(f"it nests more than {_MAX_DEPTH} levels deep")
    if isinstance(value, float):
        if math.isinf(value):
            raise ValueError("it holds an infinite number")
        return None if math.isnan(value) else value
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, list | tuple):
        return [_plain(each, depth - 1) for each in value]
    if url := embedded(value):
        return url
    if isinstance(value := _unwrapped(value), Mapping):
        return {key: _plain(each, depth - 1) for key, each in value.items()}
    if type(value).__name__ in ("NAType", "NaTType"):  # pandas' missing values
        return None
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, decimal.Decimal | uuid.UUID | os.PathLike):
        return str(value)
    if isinstance(value, enum.Enum):
        return _plain(value.value, depth - 1)
    if hasattr(value, "tolist"):  # NumPy's scalars and arrays
        return _plain(value.tolist(), depth - 1)
    raise TypeError(f"it holds a value of type {type(value).__name__}")


def _numbered(rows: Iterable[Any]) -> _Rows:
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise UsageError(
            f"{path} line {first_line}: nests more than {_MAX_DEPTH} levels deep"
        ) from None
    except json.JSONDecodeError as error:
        before, after = text[: error.pos].rstrip(), text[error.pos :].strip()
        trailing = (before.endswith(",") and after[:1] in ("}", "]")) or after == ","
        cause = "trailing comma" if trailing else f"{error.msg}, column {error.colno}"
        line = first_line + error.lineno - 1
        raise UsageError(f"{path} line {line}: not valid JSON ({cause})") from None


def _json(path: Path) -> _Rows:
    """One list, or an object on each line, whichever the file's name says."""
    text = read_text(path)
    # Not splitlines(): a JSON string may hold U+2028 and its like.
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    by_line = path.suffix.lower() != ".json" or (len(lines) > 1 and lines[0][1].rstrip()[-1] == "}")
    if by_line and not text.lstrip().startswith("["):
        return ((f"line {number}", _parse_json(line, path, number)) for number, line in lines)
    if not isinstance(rows := _parse_json(text, path), list):
        raise UsageError(f"{path}: must hold a list of tasks, not one {type(rows).__name__}")
    return _numbered(rows)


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
    ".jsonl": _json,
    ".ndjson": _json,
    ".json": _json,
    ".csv": read_csv,
    ".tsv": read_csv,
    ".xlsx": read_excel,
    ".parquet": _parquet,
}
