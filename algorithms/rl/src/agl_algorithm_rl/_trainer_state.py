"""A run's step and its place in the data: all that a checkpoint holds besides the learner's."""

import functools
import random
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

# Neighbours are drawn from a window this many times wider, since adjacent rows may be paraphrases.
_NEARBY = 8


@functools.lru_cache(maxsize=1)
def _shuffled(size: int, seed: int, epoch: int, neighbours: int) -> list[int]:
    draws = random.Random(f"{seed}/{epoch}")
    order = draws.sample(range(size), size)
    if neighbours == 1:
        return order
    order.sort(key=lambda index: index // (_NEARBY * neighbours))
    runs = [order[start : start + neighbours] for start in range(0, size, neighbours)]
    return [index for run in draws.sample(runs, len(runs)) for index in run]


@dataclass
class TrainerState:
    step: int = 0
    tasks_drawn: int = 0
    idle_steps: int = 0
    unfinished: list[int] = field(default_factory=list)
    """Tasks that were drawn ahead, and come first."""
    reference_steps: int = 0
    """The run's first steps, which imitate the reference."""
    recent: list[tuple[int, bool]] = field(default_factory=list)
    """The tasks that were tried last, and whether the rewards of each differed."""
    equal_streaks: dict[str, int] = field(default_factory=dict)
    """By a task's index, how many times in a row its rewards were equal."""
    rate_scale: float = 1.0
    """What the steering has multiplied the learning rate by."""
    temperature: float | None = None
    """Where the steering has taken it."""
    group_seconds: float = 0.0
    """What a step has lately spent on each of its useful groups."""

    @classmethod
    def restored(cls, state: Mapping[str, Any]) -> "TrainerState":
        """Earlier checkpoints also hold which step was best, which the run now works out."""
        return cls(**{each.name: state[each.name] for each in fields(cls) if each.name in state})

    def draw(self, count: int, size: int, seed: int, neighbours: int = 1) -> list[int]:
        """The next tasks' indices. Each epoch is one shuffle, and a step may span two."""
        indices: list[int] = []
        while len(indices) < count:
            epoch, offset = divmod(self.tasks_drawn, size)
            taken = _shuffled(size, seed, epoch, neighbours)[offset : offset + count - len(indices)]
            indices += taken
            self.tasks_drawn += len(taken)
        return indices
