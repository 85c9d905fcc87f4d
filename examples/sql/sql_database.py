"""Runs model-written SQL safely, and compares its rows with the right ones."""

import contextlib
import functools
import re
import sqlite3
import time
from collections import Counter
from pathlib import Path
from typing import Any

Rows = list[tuple[Any, ...]]

MAX_SECONDS = 2.0
MAX_ROWS = 20_000
MAX_VALUE_BYTES = 100_000
MAX_RESULT_BYTES = 10_000_000
_READING = (
    sqlite3.SQLITE_SELECT,
    sqlite3.SQLITE_READ,
    sqlite3.SQLITE_FUNCTION,
    sqlite3.SQLITE_RECURSIVE,
)


class QueryError(Exception):
    """The query is wrong, or went over a limit."""


def _connect(database: str) -> contextlib.closing[sqlite3.Connection]:
    uri = f"{Path(database).resolve().as_uri()}?mode=ro&immutable=1"
    connection = sqlite3.connect(uri, uri=True)
    connection.text_factory = lambda data: data.decode(errors="replace")
    return contextlib.closing(connection)


@functools.lru_cache(maxsize=256)
def schema(database: str) -> str:
    with _connect(database) as connection:
        tables = connection.execute(
            "SELECT t.name, group_concat(c.name, ', ')"
            " FROM sqlite_master t, pragma_table_info(t.name) c"
            " WHERE t.type = 'table' AND t.name NOT LIKE 'sqlite_%' GROUP BY t.rowid"
        )
        return "\n".join(f"{table}({columns})" for table, columns in tables)


def execute(database: str, query: str) -> Rows:
    # Processor time, so that a busy machine does not change a reward.
    deadline = time.thread_time() + MAX_SECONDS
    with _connect(database) as connection:
        # A row's size is capped, and large sorts spill to disk, so memory is bounded.
        connection.execute("PRAGMA temp_store = FILE")
        connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_VALUE_BYTES)
        connection.setlimit(sqlite3.SQLITE_LIMIT_COLUMN, 200)
        connection.set_progress_handler(lambda: time.thread_time() > deadline, 1000)
        connection.set_authorizer(
            lambda action, *_: sqlite3.SQLITE_OK if action in _READING else sqlite3.SQLITE_DENY
        )
        rows, size = [], 0
        try:
            for row in connection.execute(query):
                rows.append(row)
                size += sum(len(value) if isinstance(value, str | bytes) else 8 for value in row)
                if len(rows) > MAX_ROWS or size > MAX_RESULT_BYTES:
                    raise QueryError("the result is too large")
        except (sqlite3.Error, ValueError) as error:
            too_slow = time.thread_time() > deadline
            raise QueryError("the query took too long" if too_slow else str(error)) from None
        return rows


def same_result(rows: Rows, gold: Rows, gold_query: str) -> bool:
    """Columns may come in any order. So may rows, unless the gold query sorts them."""
    if not rows or len(rows) != len(gold) or len(rows[0]) != len(gold[0]):
        return rows == gold
    collect = list if re.search(r"\border\s+by\b", gold_query, re.IGNORECASE) else Counter

    def extends(order: list[int]) -> bool:
        picked = (tuple(row[column] for column in order) for row in rows)
        if collect(picked) != collect(row[: len(order)] for row in gold):
            return False
        unused = [column for column in range(len(gold[0])) if column not in order]
        return not unused or any(extends([*order, column]) for column in unused)

    return extends([])
