"""Which tasks are worth their rollouts: those whose rewards are likely to differ."""

import functools
import json
import re
import zlib
from collections.abc import Sequence
from typing import Any

import torch

from agl_algorithm_rl._trainer_state import TrainerState

_REMEMBERED = 512
_BUCKETS = 4096
_CHARACTERS = 4000
_RIDGE = 1.0
_LEAST_CHANCE = 0.1  # a task that is too hard today may not be tomorrow


def _words(task: Any) -> torch.Tensor:
    """A unit vector of the words in a task."""
    text = re.sub(r"data:image/\w+;base64,[\w+/=]*", "", json.dumps(task, ensure_ascii=False))
    words = re.findall(r"\w+", text[:_CHARACTERS].lower())
    found = torch.zeros(_BUCKETS)
    found[[zlib.crc32(word.encode()) % _BUCKETS for word in words]] = 1
    return torch.nn.functional.normalize(found, dim=0)


class TaskChooser:
    """Predicts whether a task's rewards will differ, by ridge regression on recent tasks' words."""

    def __init__(self, tasks: Sequence[Any], state: TrainerState) -> None:
        self._state = state
        self._fitted: tuple[float, torch.Tensor, torch.Tensor] | None = None
        self._words = functools.lru_cache(2 * _REMEMBERED)(lambda index: _words(tasks[index]))

    def note(self, index: int, *, varied: bool) -> None:
        state, self._fitted = self._state, None
        state.recent = [*state.recent[1 - _REMEMBERED :], (index, varied)]
        if varied:
            state.equal_streaks.pop(str(index), None)
        else:
            state.equal_streaks[str(index)] = state.equal_streaks.get(str(index), 0) + 1

    def chance(self, index: int) -> float:
        """The probability of running this task when it is drawn."""
        if len({varied for _, varied in self._state.recent}) < 2:
            return 1.0
        usual, centre, weights = self._fitted = self._fitted or self._fit()
        expected = usual + ((self._words(index) - centre) @ weights).item()
        promise = min(1.0, max(0.0, expected) / min(1.0, 1.5 * usual)) ** 2
        return max(_LEAST_CHANCE, promise / 2 ** self._state.equal_streaks.get(str(index), 0))

    def _fit(self) -> tuple[float, torch.Tensor, torch.Tensor]:
        recent = self._state.recent
        words = torch.stack([self._words(index) for index, _ in recent])
        varied = torch.tensor([float(each) for _, each in recent])
        centred = words - (centre := words.mean(0))
        gram = centred @ centred.T + _RIDGE * torch.eye(len(recent))
        return (
            varied.mean().item(),
            centre,
            torch.linalg.solve(gram, varied - varied.mean()) @ centred,
        )
