"""Questions that only the library can answer."""

import random
import runpy
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def generate(draws: random.Random) -> Iterator[dict[str, Any]]:
    for name, facts in runpy.run_path(str(Path(__file__).with_name("library.py")))[
        "ISLANDS"
    ].items():
        topic = draws.choice(list(facts))
        yield {"question": f"What is the main {topic} of {name}?", "answer": facts[topic]}
