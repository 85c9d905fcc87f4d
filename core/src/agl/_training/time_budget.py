"""The setting `minutes`: how many steps and validations fit, going by those so far."""

import math
import time
from collections.abc import Mapping
from statistics import fmean

from agl._reports.scores import History

_FIRST_GUESS = 30  # steps, until one has been timed. It sets the warm-up.
_ENOUGH_STEPS = 25
_ONE_VALIDATION, _ALL_VALIDATIONS = 0.15, 0.35  # at most, as shares of the time
_SLACK = 1.2
_LEAST_GROWTH = 0.4  # however short the replies become, the prompts must still be read
_RECENT = 3


class TimeBudget:
    def __init__(
        self, minutes: float, began: float, history: History, *, is_judged: bool = False
    ) -> None:
        """`history` is that of the run so far, whose time counts too."""
        self._seconds, self._is_judged = 60 * minutes, is_judged
        spent = max((m.get("elapsed_seconds", 0.0) for m in history.values()), default=0.0)
        self._zero, self._mark = began - spent, time.monotonic()
        self._steps = [m["step_seconds"] for m in history.values() if "step_seconds" in m]
        self._validations: dict[int, float] = {}
        self._lengths: dict[int, float] = {}
        """By step, the tokens that a training rollout wrote."""
        for step, metrics in sorted(history.items()):
            self._keep(step, metrics)
        self._last_step = max(history, default=0)

    @property
    def seconds_left(self) -> float:
        return self._seconds - (time.monotonic() - self._zero)

    @property
    def validation_seconds(self) -> float:
        """The most that one validation should take."""
        return _ONE_VALIDATION * self._seconds

    @property
    def step_seconds(self) -> float:
        return self._seconds / _ENOUGH_STEPS

    def note(self, step: int, metrics: Mapping[str, float]) -> dict[str, float]:
        """Takes each report. Returns the metrics from which a resumed run reads the clock."""
        now, timed = time.monotonic(), {}
        self._keep(step, metrics)
        if step > self._last_step:
            self._steps.append(now - self._mark - metrics.get("val_seconds", 0.0))
            timed["step_seconds"] = self._steps[-1]
        self._mark, self._last_step = now, step
        return timed | {"elapsed_seconds": now - self._zero}

    def steps_that_fit(self) -> int:
        """Before the last validation. The last step is allowed the time of the slowest lately."""
        if not (recent := self._steps[-_RECENT:]):
            return _FIRST_GUESS
        room = self.seconds_left - self._next_validation() - max(recent)
        return max(0, 1 + math.floor(room * len(recent) / sum(recent)))

    def can_spare_validation(self) -> bool:
        """Besides the last one. The run must still have room for a step after it."""
        cost, step = self._next_validation(), max(self._steps[-_RECENT:], default=0.0)
        is_cheap = sum(self._validations.values()) + 2 * cost <= _ALL_VALIDATIONS * self._seconds
        return is_cheap and self.seconds_left > 2 * cost + step

    def _keep(self, step: int, metrics: Mapping[str, float]) -> None:
        if "val_seconds" in metrics:
            self._validations[step] = metrics["val_seconds"]
        if metrics.get("response_tokens"):
            self._lengths[step] = metrics["response_tokens"] / metrics["rollouts"]

    def _next_validation(self) -> float:
        latest = list(self._validations.items())[-2:]
        if self._is_judged and len(latest) == 1:
            # The judge has nothing to compare in the first, and two calls a task in the others.
            return 3 * _SLACK * latest[0][1]
        return _SLACK * max((took * self._growth_since(step) for step, took in latest), default=0.0)

    def _growth_since(self, step: int) -> float:
        """Training makes replies longer or shorter, and a validation with them."""
        if not (lengths := self._lengths):
            return 1.0
        nearest = sorted(lengths, key=lambda each: abs(each - step))[:_RECENT]
        then, now = (fmean(map(lengths.__getitem__, s)) for s in (nearest, [*lengths][-_RECENT:]))
        return max(now / then, _LEAST_GROWTH)
