"""Checks a written answer: the writer solves the task again, without seeing it.

An agent sometimes hits a wrong answer by chance, so trying a task does not find these.
"""

from collections.abc import Callable, Sequence

from agl_command_tasks._brief import (
    SHOWN,
    Brief,
    Json,
    chat_request,
    json_lines,
    object_in,
    object_schema,
)
from agl_command_tasks._copies import SHORT, words_of

_ANSWERS = ("answer", "expected", "ground_truth", "label", "target", "solution")
_SYSTEM = (
    "Solve the task. Reply with JSON alone: `working`, in which you work it out, and then "
    "`answer`, as short as can be and in the form of any examples."
)


def confirmed(
    tasks: list[Json], brief: Brief, ask: Callable[[Sequence[Json]], list[str]]
) -> list[Json]:
    """Only short answers can be compared. Those that need a server's data cannot be worked out."""
    column = next((name for name in _ANSWERS if name in brief.columns), None)
    if column is None or column == brief.main_column or brief.tools:
        return tasks
    short = [task for task in tasks if len(words_of(task[column])) <= SHORT]
    replies = ask([_request(task, column, brief) for task in short]) if short else []
    wrong = [t for t, reply in zip(short, replies, strict=True) if not _agrees(t[column], reply)]
    return [task for task in tasks if task not in wrong]


def _request(task: Json, column: str, brief: Brief) -> Json:
    parts = [f"The kind of task: {brief.about}"] * bool(brief.about)
    if shown := brief.examples[:SHOWN]:
        parts.append(f"Examples:\n{json_lines(list(map(brief.own, shown)))}")
    asked = {name: value for name, value in task.items() if name != column}
    parts.append(f"The task, whose `{column}` is wanted:\n{json_lines([asked])}")
    working = {"type": "string", "maxLength": 1200}  # a small model may go round in circles
    schema = object_schema({"working": working, "answer": brief.columns[column]})
    return chat_request(_SYSTEM, parts, schema)


def _agrees(written: object, reply: str) -> bool:
    try:
        return words_of(object_in(reply)["answer"]) == words_of(written)
    except (ValueError, LookupError):
        return False
