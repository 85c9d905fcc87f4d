"""Where a run stands: all that a checkpoint holds besides the engine's own state."""

import random
from dataclasses import dataclass


@dataclass
class Position:
    step: int = 0
    tasks_drawn: int = 0
    idle_steps: int = 0
    best_step: int = 0
    best_score: float | None = None
    validations_since_best: int = 0

    def draw(self, count: int, size: int, seed: int) -> list[int]:
        """The next tasks' indices. Each epoch is one shuffle, and a step may span two."""
        indices: list[int] = []
        while len(indices) < count:
            epoch, offset = divmod(self.tasks_drawn, size)
            order = random.Random(f"{seed}/{epoch}").sample(range(size), size)
            taken = order[offset : offset + count - len(indices)]
            indices += taken
            self.tasks_drawn += len(taken)
        return indices

    def note_validation(self, score: float) -> None:
        if self.best_score is None or score > self.best_score:
            self.best_step, self.best_score, self.validations_since_best = self.step, score, 0
        else:
            self.validations_since_best += 1
