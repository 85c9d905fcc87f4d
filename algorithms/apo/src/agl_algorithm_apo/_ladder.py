"""Makes a judge's verdicts into scores that a search can rank.

A candidate meets the incumbent's rollout of each task. It gets the incumbent's score there, plus
0.5 for a win and less 0.5 for a loss. So its mean is higher only if it wins more than it loses.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from agl.plugin import Trajectory, return_of

_TIE = 0.5
_Results = dict[int, tuple[str, float | None]]
"""For each task, a rollout's id and its score."""


class Ladder:
    def __init__(self, race_tasks: Sequence[int], saved: Mapping[str, Any]) -> None:
        self._race_tasks = race_tasks
        self._incumbent: _Results = {int(task): tuple(each) for task, each in saved.items()}
        self._tried: dict[str, _Results] = {}

    @property
    def opponents(self) -> dict[int, str]:
        return {task: id for task, (id, _) in self._incumbent.items()}

    def score(self, prompts: Mapping[str, str], trajectory: Trajectory) -> float | None:
        """The first rollout of a task that has no incumbent becomes it."""
        rollout, score = trajectory.rollout, return_of(trajectory.rollout)
        level = self._incumbent.get(rollout.group, ("", None))[1]
        if score is not None and level is not None:
            score += level - _TIE
        self._incumbent.setdefault(rollout.group, (rollout.id, score))
        self._tried.setdefault(_key(prompts), {})[rollout.group] = rollout.id, score
        return score

    def promote(self, best: Mapping[str, str]) -> dict[str, Any]:
        """Ends a step, and returns the state to save. Only the race's tasks keep an incumbent."""
        results = self._incumbent | self._tried.get(_key(best), {})
        self._incumbent, self._tried = {task: results[task] for task in self._race_tasks}, {}
        return {str(task): each for task, each in self._incumbent.items()}


def _key(prompts: Mapping[str, str]) -> str:
    return json.dumps(prompts, sort_keys=True)
