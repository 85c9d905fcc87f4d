"""Which tasks are worth their rollouts: those whose rewards are likely to differ."""

import functools
import json
import re
import zlib
from collections.abc import Sequence
from typing import Any

import torch

from agl_algorithm_rl._position import Position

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


class Chooser:
    """Most tasks are new to a run, so a ridge regression on their words stands in for a score."""

    def __init__(self, tasks: Sequence[Any], position: Position) -> None:
        self._position = position
        self._fitted: tuple[float, torch.Tensor, torch.Tensor] | None = None
        self._words = functools.lru_cache(2 * _REMEMBERED)(lambda index: _words(tasks[index]))

    def note(self, index: int, *, varied: bool) -> None:
        position, self._fitted = self._position, None
        position.recent = [*position.recent[1 - _REMEMBERED :], (index, varied)]
        if varied:
            position.equal_streaks.pop(str(index), None)
        else:
            position.equal_streaks[str(index)] = position.equal_streaks.get(str(index), 0) + 1

    def chance(self, index: int) -> float:
        """With which to run this task when its turn comes."""
        if len({varied for _, varied in self._position.recent}) < 2:
            return 1.0
        usual, centre, weights = self._fitted = self._fitted or self._fit()
        expected = usual + ((self._words(index) - centre) @ weights).item()
        promise = min(1.0, max(0.0, expected) / min(1.0, 1.5 * usual)) ** 2
        return max(_LEAST_CHANCE, promise / 2 ** self._position.equal_streaks.get(str(index), 0))

    def _fit(self) -> tuple[float, torch.Tensor, torch.Tensor]:
        recent = self._position.recent
        words = torch.stack([self._words(index) for index, _ in recent])
        varied = torch.tensor([float(each) for _, each in recent])
        centred = words - (centre := words.mean(0))
        gram = centred @ centred.T + _RIDGE * torch.eye(len(recent))
        return (
            varied.mean().item(),
            centre,
            torch.linalg.solve(gram, varied - varied.mean()) @ centred,
        )
