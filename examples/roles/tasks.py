"""Pairs of numbers."""

import random
from collections.abc import Iterator
from typing import Any


def generate(draws: random.Random) -> Iterator[dict[str, Any]]:
    for first in range(10, 40):
        yield from ({"first": first, "second": n} for n in range(10, 40) if n != first)
