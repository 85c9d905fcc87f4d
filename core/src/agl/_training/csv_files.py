"""Reads a table as spreadsheets export it: any usual delimiter, blank rows, a title on top."""

import csv
import io
import itertools
import logging
import re
from collections.abc import Iterator
from pathlib import Path

from agl._contracts.errors import UsageError
from agl._training.text_files import read_text

logger = logging.getLogger("agl")

_MOST_TITLES = 5


def read_csv(path: Path) -> Iterator[tuple[str, dict[str, str]]]:
    rows = _table(read_text(path), path)
    if not rows:
        return
    (header_at, header), *records = rows
    header = [name.strip() for name in header]
    for name in header:
        if name and header.count(name) > 1:
            raise UsageError(f"{path} line {header_at}: two columns are named {name!r}")
    for line, row in records:
        if len(row) < len(header) and any(header[len(row) :]):
            raise UsageError(f"{path} line {line}: {len(row)} fields for {len(header)} columns")
        for column, cell in enumerate(row):
            is_index = not column and cell.strip().isdigit()  # as pandas writes it
            if cell.strip() and not is_index and (column >= len(header) or not header[column]):
                raise UsageError(
                    f"{path} line {line}: field {column + 1} has no name in the header"
                )
        yield f"line {line}", {name: cell for name, cell in zip(header, row, strict=False) if name}


def _table(text: str, path: Path, delimiters: str = ",;\t|") -> list[tuple[int, list[str]]]:
    """The rows that are not blank, each with its line, from the header on."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = list(itertools.islice(filter(str.strip, io.StringIO(text)), _MOST_TITLES + 2))
    first = (lines or [""])[0].rstrip("\n")
    if first.lower().startswith("sep=") and len(first) == 5:  # Excel's hint
        delimiters, text, lines = first[4], text.replace(first, "", 1), lines[1:]
    # The header is the first line with several cells. Those above it are titles.
    delimiter, header = max(delimiters, key=lambda d: first.endswith(d)), ""
    for line in lines[:-1] or lines:
        counts = {d: _filled(next(csv.reader([line], delimiter=d))) for d in delimiters}
        if max(counts.values()) > 1:
            delimiter, header = max(counts, key=counts.__getitem__), line
            break
    spaced = f"{delimiter} " in header  # then the rows are written that way too
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, skipinitialspace=spaced, strict=True
    )
    try:
        rows = [(reader.line_num, row) for row in reader if _filled(row)]
    except csv.Error as error:
        raise UsageError(f"{path} line {reader.line_num}: not valid CSV ({error})") from None
    titles = len(list(itertools.takewhile(lambda each: _filled(each[1]) == 1, rows)))
    if not titles or titles == len(rows):
        return rows
    (title_at, title), (header_at, names), *records = rows[titles - 1 :]
    if not title[0].strip():  # no title: pandas leaves the name of its index empty
        return rows
    # In a file of one column, a stray delimiter would make a header of a task.
    is_set_off = header_at > title_at + 1 or len(title) > 1
    is_table = records and all(len(row) == len(names) for _, row in records)
    are_names = delimiter != "|" and all(re.fullmatch(r"\s*[\w.-]*", name) for name in names)
    if not (is_table and (is_set_off or are_names)):
        is_text = delimiter == "|" or any(len(row) == 1 for _, row in rows[1:])
        if delimiter != "," and len(title) == 1 and is_text:
            return _table(text, path, ",")
        raise UsageError(
            f"{path} line {header_at}: several fields under one column name; quote the field, "
            "or leave a blank line between the title and the header"
        )
    logger.warning("%s: taking line %d for the header, and all above for a title.", path, header_at)
    return rows[titles:]


def _filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)
