"""The example's tasks: generated for a small database, or read from Spider."""

import contextlib
import json
import random
import re
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sql_database import execute

Task = dict[str, Any]

# Each table: the word for one row, its text columns with their values, its numbers with ranges.
_TABLES: dict[str, tuple[str, dict[str, list[str]], dict[str, range]]] = {
    "products": (
        "product",
        {
            "category": ["toys", "books", "games", "tools", "food", "music"],
            "color": ["red", "blue", "green", "black", "white", "yellow"],
        },
        {"price": range(5, 100), "weight": range(1, 60)},
    ),
    "stores": (
        "store",
        {"city": ["Paris", "Tokyo", "Cairo", "Lima", "Oslo", "Delhi"]},
        {"area": range(20, 100), "rent": range(10, 90)},
    ),
    "trucks": (
        "truck",
        {"fuel": ["diesel", "petrol", "electric", "hydrogen"]},
        {"capacity": range(10, 80), "age": range(1, 40)},
    ),
}
_AGGREGATES = {"highest": "MAX", "lowest": "MIN", "average": "AVG", "total": "SUM"}
_ROWS = 80


def _create_database(path: Path, draw: random.Random) -> None:
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        for table, (noun, texts, numbers) in _TABLES.items():
            columns = ["name TEXT", *(f"{c} TEXT" for c in texts), *(f"{c} INT" for c in numbers)]
            db.execute(f"CREATE TABLE {table} ({', '.join(columns)})")
            for row in range(_ROWS):
                values = [draw.choice(options) for options in (*texts.values(), *numbers.values())]
                insert = f"INSERT INTO {table} VALUES (?{', ?' * len(values)})"
                db.execute(insert, [f"{noun} {row + 1}", *values])
        db.commit()
        write_if_changed(path, db.serialize())


def write_if_changed(path: Path, data: bytes) -> None:
    """Another run may be reading it."""
    if not (path.exists() and path.read_bytes() == data):
        path.write_bytes(data)


def _conditions(table: str) -> Iterator[tuple[str, str]]:
    _, texts, numbers = _TABLES[table]
    for column, values in texts.items():
        for value in values:
            yield f"whose {column} is {value}", f"{column} = '{value}'"
    for column, values in numbers.items():
        for value in values[8:-8:12]:
            yield f"whose {column} is above {value}", f"{column} > {value}"
            yield f"whose {column} is below {value}", f"{column} < {value}"


def _questions(draw: random.Random) -> Iterator[tuple[str, str]]:
    for table, (_, texts, numbers) in _TABLES.items():
        for words, condition in _conditions(table):
            rows, source = f"{table} {words}", f"FROM {table} WHERE {condition}"
            counting = ("How many {} are there?", "Count the {}.", "Give the number of {}.")
            yield draw.choice(counting).format(rows), f"SELECT COUNT(*) {source}"
            for column in ("name", draw.choice([c for c in (*texts, *numbers) if c not in words])):
                verb = draw.choice(("List", "Show", "Find"))
                yield f"{verb} the {column} of all {rows}.", f"SELECT {column} {source}"
            for word, function in _AGGREGATES.items():
                column = draw.choice([c for c in numbers if c not in words])
                asking = draw.choice(("What is the {} {} of {}?", "Find the {} {} among {}."))
                yield asking.format(word, column, rows), f"SELECT {function}({column}) {source}"


def generate(folder: Path, held_out: int = 100) -> tuple[list[Task], list[Task]]:
    """No two tasks share a question or a gold query, so the held-out ones are truly unseen."""
    draw, database = random.Random(0), folder / "shop.sqlite"
    _create_database(database, draw)
    tasks = [
        {"database": str(database), "question": question, "query": query}
        for question, query in _questions(draw)
        if execute(str(database), query) not in ([], [(None,)], [(0,)])
    ]
    draw.shuffle(tasks)
    return tasks[held_out:], tasks[:held_out]


def read_spider(folder: Path) -> tuple[list[Task], list[Task]]:
    def read(name: str) -> list[Task]:
        try:
            tasks = [
                {
                    "database": str(folder / "database" / row["db_id"] / f"{row['db_id']}.sqlite"),
                    "question": row["question"],
                    "query": row["query"],
                }
                for row in json.loads((folder / name).read_bytes())
            ]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{folder / name}: not in Spider's layout ({error!r})") from None
        for database in {task["database"] for task in tasks}:
            if not Path(database).is_file():
                raise ValueError(f"{database}: no such file, though {name} names it")
        return tasks

    return read("train_spider.json"), read("dev.json")


def reference(task: Task) -> str:
    """The gold query, spaced and quoted as a model would write it."""
    query = re.sub(r'"([^"\']*)"', r"'\1'", " ".join(task["query"].split()))
    query = re.sub(r"\b(count|avg|sum|min|max)\s*\(", lambda call: f"{call[1].upper()}(", query)
    return query.replace(" ,", ",").rstrip("; ")
