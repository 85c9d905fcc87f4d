"""Reads one sheet of an .xlsx workbook. As from a CSV file, every value becomes text."""

import datetime
import io
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from agl._contracts.errors import UsageError, describe, suggest
from agl._training.csv_files import read_cells
from agl._training.text_files import read_bytes


def read_excel(path: Path, sheet_name: str | None = None) -> Iterator[tuple[str, dict[str, str]]]:
    data = read_bytes(path)
    sheet = _chosen(_workbook(path, data, values=True), path, sheet_name)
    formulas = _workbook(path, data, values=False)[sheet.title]
    try:
        cells = {
            (cell.row, cell.column): text
            for row in sheet.iter_rows()
            for cell in row
            if (text := _text(cell, formulas[cell.coordinate].data_type == "f")).strip()
        }
        numbers, columns = ({place[axis] for place in cells} for axis in (0, 1))
        for merged in sheet.merged_cells.ranges:  # a cell that spans rows belongs to each of them
            if text := cells.get((merged.min_row, merged.min_col)):
                rows = numbers.intersection(range(merged.min_row, merged.max_row + 1))
                cells |= {(row, merged.min_col): text for row in rows}
        rows = [
            (row, [cells.get((row, column), "") for column in sorted(columns)])
            for row in sorted(numbers)
        ]
        for place, task in read_cells(path, rows):
            yield place.replace("line", "row"), task
    except ValueError as error:
        problem = re.sub(r"\bline(?= \d| must)", "row", str(error))
        raise UsageError(f"{path} {problem}") from None


def _workbook(path: Path, data: bytes, *, values: bool) -> Any:
    try:
        import openpyxl
    except ImportError:
        raise UsageError(f"{path}: reading Excel needs openpyxl: pip install openpyxl") from None
    try:
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions that it drops
            return openpyxl.load_workbook(io.BytesIO(data), data_only=values)
    except Exception as error:  # it raises whatever its zip and XML readers do
        raise UsageError(
            f"{path}: not a workbook that can be read ({describe(error)}); save it as .xlsx, with "
            "no password"
        ) from None


def _chosen(workbook: Any, path: Path, name: str | None) -> Any:
    sheets = {sheet.title: sheet for sheet in workbook.worksheets}
    if name is not None:
        if name not in sheets:
            raise UsageError(f"{path} has no sheet {name!r}: {suggest(name, sheets)}")
        return sheets[name]
    filled = [
        title
        for title, sheet in sheets.items()
        if sheet.sheet_state == "visible"
        and any(value is not None for row in sheet.values for value in row)
    ]
    if len(filled) > 1:
        raise UsageError(
            f"{path} has several sheets ({', '.join(filled)}): name one, as '{path}#{filled[0]}'"
        )
    if not filled:
        raise UsageError(f"{path}: holds no tasks")
    return sheets[filled[0]]


def _text(cell: Any, is_formula: bool) -> str:
    value = cell.value
    if cell.data_type == "e":
        raise ValueError(f"cell {cell.coordinate}: holds the error {value}")
    if value is None:
        if is_formula and cell.data_type != "str":  # "str" is a formula that gave empty text
            raise ValueError(
                f"cell {cell.coordinate}: its formula has no stored result; open the file in a "
                "spreadsheet, and save it"
            )
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, cell.number_format)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat().removesuffix("T00:00:00")
    # Excel stores a control character, such as a carriage return, as _x000D_.
    text = re.sub(r"_x(00[01][0-9A-F])_", lambda code: chr(int(code[1], 16)), str(value))
    return text.replace("\r\n", "\n")


def _number(value: float, form: str) -> str:
    """In full. A format counts only where it restores what was typed: 50%, or 00501."""
    if re.fullmatch(r"[0#,.]+ ?%", form):
        return f"{value * 100:.15g}%"
    text = str(value) if isinstance(value, int) else f"{value:.15g}"
    return text.zfill(len(form)) if re.fullmatch("0+", form) and text.isdigit() else text
