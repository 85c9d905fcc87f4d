"""Reads a table as spreadsheets export it: any usual separator, blank rows, a title on top."""

import csv
import itertools
import logging
import re
from collections.abc import Iterator
from pathlib import Path

from agl._contracts.errors import UsageError
from agl._training.csv_headers import Table
from agl._training.text_files import read_text

logger = logging.getLogger("agl")

_SEPARATORS = "\t;,|"  # a column's name is likelier to hold a comma than a semicolon
_NO_SEPARATOR = "\x1f"
_TOP_LINES, _SAMPLE_ROWS = 10, 100
_Row = tuple[int, list[str]]


def read_csv(path: Path) -> Iterator[tuple[str, dict[str, str]]]:
    text, separators = read_text(path), _SEPARATORS
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    if hint := re.match(r"(?i)\s*(sep=(.))\n", text):  # Excel's
        text, separators = text.replace(hint[1], "", 1), hint[2]
    lines = [f"{line}\n" for line in text.split("\n")]
    content = re.compile(rf'[^\s"{re.escape(separators)}]')
    filled = (number for number, line in enumerate(lines, 1) if content.search(line))
    try:
        tables = [_sniffed(lines, n, separators) for n in itertools.islice(filled, _TOP_LINES)]
        if not tables:
            return
        if not (table := _under_title(path, tables)):
            _check_columns(table := _first_if_sure(tables), lines)
        yield from _records(_rows(lines, table.line, table.separator, table.is_spaced, strict=True))
    except ValueError as error:
        raise UsageError(f"{path} {error}") from None


def read_cells(path: Path, rows: list[_Row]) -> Iterator[tuple[str, dict[str, str]]]:
    """The same for a sheet's rows that are not blank. Raises ValueError."""
    tables = [
        Table(line, "", False, [row for _, row in rows[n : n + _SAMPLE_ROWS]])
        for n, (line, _) in enumerate(rows[:_TOP_LINES])
    ]
    if tables:
        table = _under_title(path, tables, "row") or _first_if_sure(tables)
        yield from _records(iter(rows[tables.index(table) :]))


def _under_title(path: Path, tables: list[Table], unit: str = "line") -> Table | None:
    table = next((t for n, t in enumerate(tables) if n and t.is_under_title(tables[:n])), None)
    if table:
        logger.warning("%s: the header is %s %d, under a title.", path, unit, table.line)
    return table


def _sniffed(lines: list[str], line: int, separators: str) -> Table:
    """Guesses the separator from the header line only: commas in the rows' text would mislead."""
    sniffer = csv.Sniffer()
    sniffer.preferred = list(separators)
    try:
        dialect = sniffer.sniff(lines[line - 1][:1000], separators)
        separator, is_spaced = dialect.delimiter, bool(dialect.skipinitialspace)
    except csv.Error:
        separator, is_spaced = _NO_SEPARATOR, False
    sample = itertools.islice(_rows(lines, line, separator, is_spaced), _SAMPLE_ROWS)
    return Table(line, separator, is_spaced, [row for _, row in sample])


def _first_if_sure(tables: list[Table]) -> Table:
    table, *later = tables
    if later and later[0].may_be_under_title(table):
        raise ValueError(
            f"line {later[0].line}: this or line {table.line} may be the header; remove a "
            "title, or move a row of data down"
        )
    if table.starts_with_data or table.rows[0][0].startswith("```"):
        raise ValueError(f"line {table.line}: the first line must name the columns")
    return table


def _check_columns(table: Table, lines: list[str]) -> None:
    if len(table.rows[0]) > 1:
        return
    # A separator in a few rows is just text. In most rows, it probably separates columns.
    for separator in ",\t" if table.has_usual_name else _SEPARATORS:
        _, *rows = itertools.islice(_rows(lines, table.line, separator), _SAMPLE_ROWS)
        parted = [line for line, row in rows if len(row) > 1]
        if parted and 2 * len(parted) >= len(rows):
            raise ValueError(
                f"line {parted[0]}: several fields under one column name; quote the field, or "
                f"if line {table.line} is a title, remove it"
            )


def _rows(
    lines: list[str], start: int, separator: str, is_spaced: bool = False, *, strict: bool = False
) -> Iterator[_Row]:
    """The rows that are not blank, each with its line number."""
    reader = csv.reader(
        lines[start - 1 :], delimiter=separator, skipinitialspace=is_spaced, strict=strict
    )
    try:
        yield from ((start - 1 + reader.line_num, row) for row in reader if "".join(row).strip())
    except csv.Error as error:
        raise ValueError(f"line {start - 1 + reader.line_num}: not valid CSV ({error})") from None


def _records(rows: Iterator[_Row]) -> Iterator[tuple[str, dict[str, str]]]:
    header_at, header = next(rows)
    header = [name.strip() for name in header]
    for name in header:
        if name and header.count(name) > 1:
            raise ValueError(f"line {header_at}: two columns are named {name!r}")
    for line, row in rows:
        if len(row) < len(header) and any(header[len(row) :]):
            raise ValueError(f"line {line}: {len(row)} fields for {len(header)} columns")
        for column, cell in enumerate(row):
            is_index = not column and cell.strip().isdigit()  # as pandas writes it
            if cell.strip() and not is_index and (column >= len(header) or not header[column]):
                raise ValueError(f"line {line}: field {column + 1} has no name in the header")
        yield f"line {line}", {name: cell for name, cell in zip(header, row, strict=False) if name}
