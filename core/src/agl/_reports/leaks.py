"""Finds copies of a task: within one dataset, and among the tasks that were trained on."""

import contextlib
import hashlib
import json
import re
from collections.abc import Collection, Sequence
from typing import Any

from agl._contracts.rollouts import Task

_ROWS = (
    "question|task|problem|sample|example|row|item|instance|query|prompt|record|case|unique|q|u+"
)
# Columns such as ids and split names. Two copies of a task often differ only in these.
_LABEL = re.compile(
    rf"(({_ROWS})_?)?(id|idx|index)|row(_?(no|num|number))?|(\w+_)?split|#"
    r"|(index_)?level_\d+|unnamed_\d+"
)
# These are labels too, unless they are all that tells tasks apart.
_LIKELY_LABEL = re.compile(rf"{_LABEL.pattern}|(\w+_)?(id|idx|index|no|num|number|source)|subset")
_BETWEEN_WORDS = re.compile(r"[^\w#]+|(?<=[a-z])(?=[A-Z])")
_FORMAT_1_LABELS = {"id", "uid", "idx", "index", "task_id", "split"}


def identities(tasks: Sequence[Task]) -> list[str]:
    """For each task, a digest that its copies share."""
    found = [_digest(_content(task, _LABEL)) for task in tasks]
    if len(set(found)) > 1:
        return found
    return [_digest(_content(task, None)) for task in tasks]  # then the labels are the task


def fingerprints(tasks: Sequence[Task]) -> list[set[str]]:
    """For each task, the digests by which a copy in another file is known."""
    strict, loose = identities(tasks), [_digest(_content(task, _LIKELY_LABEL)) for task in tasks]
    tells_tasks_apart = len(set(loose)) > max(1, 0.9 * len(set(strict)))
    return [{a, b} if tells_tasks_apart else {a} for a, b in zip(strict, loose, strict=True)]


def leaked(tasks: Sequence[Task], trained: Collection[str]) -> list[int]:
    """The numbers, from 1, of the tasks with a fingerprint among `trained`."""
    if not trained:
        return []
    return [
        number
        for number, (task, known) in enumerate(zip(tasks, fingerprints(tasks), strict=True), 1)
        if any(each in trained for each in (*known, _format_2_fingerprint(task)))
    ]


def warning(numbers: list[int], total: int) -> str:
    shown = ", ".join(map(str, numbers[:5])) + (", ..." if len(numbers) > 5 else "")
    return (
        f"{len(numbers)} of the {total} held-out tasks are in the training data too "
        f"(rows {shown}), so the score flatters the model: take them out of one file."
    )


def _content(value: Any, labels: re.Pattern[str] | None) -> Any:
    """Normalizes a value across file formats: CSV has only text, and Parquet pads with nulls."""
    if isinstance(value, dict):
        named = {_BETWEEN_WORDS.sub("_", k).strip("_").lower(): v for k, v in value.items()}
        kept = {
            k: _content(v, labels) for k, v in named.items() if not (labels and labels.fullmatch(k))
        }
        return {key: each for key, each in kept.items() if each not in ("", {})}
    if isinstance(value, list):
        return [_content(each, labels) for each in value]
    text = "" if value is None else " ".join(str(value).split())
    with contextlib.suppress(ValueError):
        if len(text) < 16:  # a float cannot hold more digits
            return repr(float(text))
    return text.lower() if text.lower() in ("true", "false") else text


def _format_2_fingerprint(task: Task) -> str:
    """As runs with stores of format 1 and 2 recorded it."""
    return _digest({k: v for k, v in task.items() if k not in _FORMAT_1_LABELS} or task)


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]
