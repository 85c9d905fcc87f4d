"""Where a run stands: all that a checkpoint holds besides the engine's own state."""

import functools
import random
from dataclasses import dataclass, field


@functools.lru_cache(maxsize=1)
def _shuffled(size: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"{seed}/{epoch}").sample(range(size), size)


@dataclass
class Position:
    step: int = 0
    tasks_drawn: int = 0
    idle_steps: int = 0
    best_step: int = 0
    best_score: float | None = None
    validations_since_best: int = 0
    unfinished: list[int] = field(default_factory=list)
    """Tasks that were drawn ahead, and come first."""

    def draw(self, count: int, size: int, seed: int) -> list[int]:
        """The next tasks' indices. Each epoch is one shuffle, and a step may span two."""
        indices: list[int] = []
        while len(indices) < count:
            epoch, offset = divmod(self.tasks_drawn, size)
            taken = _shuffled(size, seed, epoch)[offset : offset + count - len(indices)]
            indices += taken
            self.tasks_drawn += len(taken)
        return indices

    def note_validation(self, score: float) -> None:
        if self.best_score is None or score > self.best_score:
            self.best_step, self.best_score, self.validations_since_best = self.step, score, 0
        else:
            self.validations_since_best += 1
