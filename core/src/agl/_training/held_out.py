"""Sets tasks aside for validation, in a run that has `minutes` or a judge, and no `--val`."""

import json
import logging
import random
from collections import Counter
from pathlib import Path

from agl._contracts.rollouts import Task
from agl._reports.scores import units_of
from agl._storage.run_folder import RunFolder
from agl._training.options import CoreOptions

logger = logging.getLogger("agl")

FILE = "held-out.jsonl"
_FEWEST_TASKS, _SHARE, _MOST = 100, 0.2, 300
_FEWEST_JUDGED = 20  # a judge's training reward cannot show a gain: only validation can


def is_wanted(options: CoreOptions, tasks: list[Task]) -> bool:
    """A resumed run keeps its choice, whatever its `minutes` are now."""
    if options.run and (folder := RunFolder(Path(options.run))).checkpoints.steps():
        return bool(folder.record.get("holds_out"))
    if options.judge:
        return len(tasks) >= _FEWEST_JUDGED
    return bool(options.minutes) and len(tasks) >= _FEWEST_TASKS


def split(tasks: list[Task], seed: int, by: str | None) -> tuple[list[Task], list[Task]]:
    """Copies of a task stay on one side, and so do the tasks that share a value of `by`."""
    units, wanted = units_of(tasks, by), min(_MOST, _SHARE * len(tasks))
    sizes, chosen, count = Counter(units), set(), 0
    for unit in random.Random(f"{seed}/held-out").sample(list(sizes), len(sizes)):
        if count < wanted and count + sizes[unit] <= len(tasks) / 2:
            chosen.add(unit)
            count += sizes[unit]
    pairs = list(zip(tasks, units, strict=True))
    return [t for t, unit in pairs if unit not in chosen], [t for t, u in pairs if u in chosen]


def write(folder: RunFolder, tasks: list[Task]) -> None:
    path = folder.path / FILE
    path.write_text("".join(f"{json.dumps(task)}\n" for task in tasks), encoding="utf-8")
    logger.info("There is no --val, so %d tasks are held out of training: %s", len(tasks), path)
