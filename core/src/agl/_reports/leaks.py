"""Finds held-out tasks that were also trained on."""

import hashlib
import json
from collections.abc import Collection, Sequence

from agl._contracts.rollouts import Task

# Two copies of a task often differ in these alone.
_LABELS = {"id", "uid", "idx", "index", "task_id", "split"}


def fingerprint(task: Task) -> str:
    content = {key: value for key, value in task.items() if key not in _LABELS} or task
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def leaked(tasks: Sequence[Task], trained: Collection[str]) -> list[int]:
    """The numbers, from 1, of the tasks whose fingerprint is among `trained`."""
    return [number for number, task in enumerate(tasks, 1) if fingerprint(task) in trained]


def warning(numbers: list[int], total: int) -> str:
    shown = ", ".join(map(str, numbers[:5])) + (", ..." if len(numbers) > 5 else "")
    return (
        f"{len(numbers)} of the {total} held-out tasks are in the training data too "
        f"(rows {shown}), so the score flatters the model: take them out of one file."
    )
