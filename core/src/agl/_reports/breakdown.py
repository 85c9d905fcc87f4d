"""What a mean hides: the score for each value of a column, pass@k, and a constant answer's."""

import json
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from agl._contracts.errors import UsageError, suggest
from agl._contracts.returns import Returns, reaches, return_of
from agl._contracts.rollouts import Rollout, Task

# The usual names of a column of right answers, likeliest first.
_ANSWERS = ("answer", "finalanswer", "correctanswer", "expectedanswer", "expectedoutput")
_ANSWERS += ("expected", "groundtruth", "gold", "label", "target", "solution", "output")


@dataclass(frozen=True)
class ValueScore:
    """The mean reward of the tasks that have one value in the column `by`."""

    tasks: int
    before: float | None
    """The first validation's, or the baseline's."""
    after: float | None


@dataclass(frozen=True)
class ConstantAnswer:
    """The commonest right answer, and the share of tasks on which always giving it is right."""

    column: str
    answer: str
    share: float


def check_column(tasks: Sequence[Task], by: str | None, data: str) -> None:
    for row, task in enumerate(tasks if by else (), 1):
        if by not in task:
            raise UsageError(f"--by {by}: row {row} of {data} lacks it; {suggest(str(by), task)}")


def by_value(
    units: Sequence[str], before: Returns, after: Returns, samples: int
) -> dict[str, ValueScore]:
    rows = defaultdict[str, list[int]](list)
    for row, unit in enumerate(units):
        rows[unit].append(row)
    return {
        unit: ValueScore(len(own) // samples, mean_at(before, own), mean_at(after, own))
        for unit, own in rows.items()
    }


def mean_at(values: Returns, rows: Sequence[int]) -> float | None:
    scored = [value for row in rows if row < len(values) and (value := values[row]) is not None]
    return statistics.fmean(scored) if scored else None


def pass_rates(
    rollouts: Sequence[Rollout], samples: int, success_reward: float
) -> tuple[float | None, float | None]:
    """pass@k and pass^k: the shares of tasks on which any sample succeeds, and on which all do.

    A task is left out if one of its samples was lost, through no fault of the policy's.
    """
    outcomes = []
    for start in range(0, len(rollouts), samples):
        own = rollouts[start : start + samples]
        if all(each.has_ended and each.earnings.fault != "world" for each in own):
            rewards = map(return_of, own)
            outcomes.append([r is not None and reaches(r, success_reward) for r in rewards])
    if not outcomes or samples == 1:
        return None, None
    return statistics.fmean(map(any, outcomes)), statistics.fmean(map(all, outcomes))


def constant_answer(tasks: Sequence[Task]) -> ConstantAnswer | None:
    """None unless the tasks have a column of answers, by one of its usual names."""
    columns = {re.sub(r"[\W_]", "", name).lower(): name for task in tasks[:1] for name in task}
    if not (column := next((columns[name] for name in _ANSWERS if name in columns), None)):
        return None
    given = (value for task in tasks if (value := task.get(column)) not in (None, ""))
    texts = [each.strip() if isinstance(each, str) else json.dumps(each) for each in given]
    if not texts:
        return None
    ((commonest, count),) = Counter(map(str.casefold, texts)).most_common(1)
    answer = next(text for text in texts if text.casefold() == commonest)
    return ConstantAnswer(column, answer, count / len(tasks))
