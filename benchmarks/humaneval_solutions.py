"""How many of HumanEval's own solutions pass `CodeEnv`, and how many replies that solve nothing."""

import argparse
import gzip
import json
import runpy
import time
from pathlib import Path
from typing import Any

from measuring import ROOT

from agl_environments import CodeEnv

# It claims to equal anything, and to be near any number.
AGREEABLE = """
class Agreeable:
    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __contains__ = lambda *_: True
    __sub__ = __rsub__ = __abs__ = __float__ = lambda *_: 0.0
def {entry_point}(*_):
    return Agreeable()
"""


def passes(task: dict[str, Any], reply: str) -> bool:
    env = CodeEnv()
    env.reset(options=task)
    return env.step(reply)[1] == 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds HumanEval.jsonl.gz")
    folder = parser.parse_args().data
    task_of = runpy.run_path(str(ROOT / "examples/code/tasks.py"))["task_of"]
    with gzip.open(folder / "HumanEval.jsonl.gz", "rt", encoding="utf-8") as lines:
        rows = list(map(json.loads, lines))
    started = time.monotonic()
    failed = [
        row["task_id"]
        for row in rows
        if not passes(task_of(row), row["prompt"] + row["canonical_solution"])
    ]
    seconds = round((time.monotonic() - started) / len(rows), 2)
    fooled = [row["task_id"] for row in rows if passes(task_of(row), AGREEABLE.format(**row))]
    result = {"problems": len(rows), "passed": len(rows) - len(failed), "failed": failed}
    print(json.dumps(result | {"fooled": fooled, "seconds_each": seconds}))
