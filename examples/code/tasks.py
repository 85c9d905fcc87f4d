"""Functions to write: generated, or HumanEval's (Chen et al., 2021, MIT)."""

import gzip
import json
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

KINDS: dict[str, Callable[[list[int], int], object]] = {
    "the sum of the numbers above {k}": lambda xs, k: sum(x for x in xs if x > k),
    "how many of the numbers are below {k}": lambda xs, k: sum(x < k for x in xs),
    "a list of each number times {k}": lambda xs, k: [x * k for x in xs],
    "the largest number plus {k}": lambda xs, k: max(xs) + k,
    "a sorted list of the numbers above {k}": lambda xs, k: sorted(x for x in xs if x > k),
}


def generate(draws: random.Random) -> Iterator[dict[str, Any]]:
    for words, function in KINDS.items():
        for k in range(2, 62):
            lists = [[k, k + 1, k - 1, *draws.sample(range(99), 4)] for _ in range(3)]
            yield {
                "prompt": f"Write a Python function f(numbers) that returns {words.format(k=k)}.",
                "tests": "\n".join(f"assert f({xs}) == {function(xs, k)}" for xs in lists),
            }


def task_of(problem: dict[str, str]) -> dict[str, Any]:
    return {
        "prompt": f"Write this function in full.\n```python\n{problem['prompt']}```",
        "setup": problem["prompt"],
        "entry_point": problem["entry_point"],
        "tests": f"{problem['test']}\ncheck({problem['entry_point']})",
    }


def read(folder: Path) -> list[list[dict[str, Any]]]:
    """HumanEval has no training split: every fourth problem is held out."""
    with gzip.open(folder / "HumanEval.jsonl.gz", "rt", encoding="utf-8") as lines:
        tasks = [task_of(json.loads(line)) for line in lines]
    return [[task for n, task in enumerate(tasks) if n % 4], tasks[::4]]
