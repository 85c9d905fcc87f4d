"""Word problems: generated, or GSM8K's (Cobbe et al., 2021, MIT)."""

import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def generate(draws: random.Random) -> Iterator[dict[str, Any]]:
    for _ in range(1000):
        a, b, c = draws.randint(100, 999), draws.randint(11, 99), draws.randint(2, 99)
        question, answer = draws.choice(
            [
                (f"A crate holds {a} nails. How many nails are in {b} crates?", a * b),
                (f"{a * b} seats stand in {b} equal rows. How many are in a row?", a),
                (f"A shop had {a * c} pens and sold {a}. How many are left?", a * c - a),
                (f"{b} boxes weigh {a} grams each, and a bag {c}. What is the total?", a * b + c),
            ]
        )
        yield {"question": question, "answer": answer}


def read(folder: Path) -> list[list[dict[str, Any]]]:
    def task(line: str) -> dict[str, Any]:
        row = json.loads(line)
        answer = row["answer"].rpartition("####")[2].replace(",", "")
        return {"question": row["question"], "answer": float(answer)}

    files = (folder / "train.jsonl", folder / "test.jsonl")
    return [list(map(task, file.read_text(encoding="utf-8").splitlines())) for file in files]
