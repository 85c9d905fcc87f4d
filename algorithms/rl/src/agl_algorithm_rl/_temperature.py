"""Steers the temperature of training rollouts: replies should differ, and should not ramble."""

from collections.abc import Iterable
from statistics import fmean
from typing import cast

from agl.plugin import Run, TrainableEngine, Trajectory
from agl_algorithm_rl._trainer_state import TrainerState

_ENTROPY = 0.45  # nats a token
_LOWEST, _HIGHEST = 0.7, 1.2
_MOST_CHANGE = 1.15


def steered(temperature: float, entropy: float) -> float:
    """Entropy grows about as the cube of the temperature, and this goes half of the way."""
    change = (_ENTROPY / max(entropy, 1e-6)) ** (1 / 6)
    change = min(max(change, 1 / _MOST_CHANGE), _MOST_CHANGE)
    return min(max(temperature * change, _LOWEST), _HIGHEST)


class Temperature:
    def __init__(self, run: Run, state: TrainerState, setting: float) -> None:
        self._run, self._state, self._start = run, state, setting
        self._fixed: float | None = setting
        if "temperature" not in run.given:
            self._fixed = cast(TrainableEngine, run.engine).learner.only_temperature

    @property
    def value(self) -> float:
        return self._fixed or self._state.temperature or self._start

    def note(self, sampled: Iterable[Trajectory]) -> None:
        """Groups of equal reward count too: they are what a wrong temperature gives."""
        calls = (call for each in sampled for call in each.triplets if self._run.selects(call))
        if not self._fixed and (scores := [x for call in calls for x in call.logprobs or ()]):
            self._state.temperature = steered(self.value, -fmean(scores))
