"""Steers the learning rate by how far each step moves the policy, and corrects a step far off."""

import logging
from dataclasses import dataclass
from typing import cast

from agl.plugin import Run, TrainableEngine
from agl_algorithm_rl._batch import Batch
from agl_algorithm_rl._options import LoopOptions, PolicyOptions
from agl_algorithm_rl._step_size import StepSize, measure
from agl_algorithm_rl._trainer_state import TrainerState

logger = logging.getLogger("agl")

# The default target is for a whole rollout: what suits a short reply would wreck a long one.
_NATS_A_ROLLOUT = 0.4
_MOST_NATS_A_TOKEN = 0.02
_HALVING_STEPS = 40  # the noise of a long run's steps adds up, so they shrink
_FAR_TOO_LONG, _FAR_TOO_SHORT = 4, 16  # as ratios of KL
_MOST_GROWTH, _MOST_CORRECTION, _MOST_SCALE = 3, 10, 30
_CORRECTIONS = 3


@dataclass(frozen=True)
class Target:
    kl: float
    """In nats a token, at the peak of the schedule."""
    scheduled: float = 1.0
    """The schedule's factor for this step."""
    noise: float = 0.0
    """The KL that rounding alone may show, as in bfloat16."""

    def is_far_exceeded(self, size: StepSize) -> bool:
        return size.kl > _FAR_TOO_LONG * max(self.kl, self.noise) or size.broken > 0.5

    def correction(self, size: StepSize) -> float | None:
        """What to multiply a step by that is far off. None for any other."""
        if self.is_far_exceeded(size):
            return self._shortening(size)
        wanted = self._wanted(size)
        return min(wanted, _MOST_CORRECTION) if wanted**2 > _FAR_TOO_SHORT else None

    def change(self, size: StepSize) -> float:
        """For the next step's rate. It goes half of the way, since one step's KL is noisy."""
        if self.is_far_exceeded(size):
            return self._shortening(size)
        return min(self._wanted(size) ** 0.5, _MOST_GROWTH)

    def _shortening(self, size: StepSize) -> float:
        return min(max(self._wanted(size), 1 / _MOST_CORRECTION), 0.5)

    def _wanted(self, size: StepSize) -> float:
        """KL grows with the square of the step. A goal that noise hides never raises the rate."""
        goal = self.kl * self.scheduled**2  # or the steering would cancel warm-up and decay
        wanted = (max(goal, self.noise) / max(size.kl, 1e-12)) ** 0.5
        return wanted if goal > self.noise else min(wanted, 1)


def usual_target(tokens_a_rollout: float, step: int) -> float:
    peak = min(_NATS_A_ROLLOUT / tokens_a_rollout, _MOST_NATS_A_TOKEN)
    return peak / (1 + (step - 1) / _HALVING_STEPS)


class StepControl:
    def __init__(self, run: Run, state: TrainerState, options: LoopOptions) -> None:
        self._learner, self._state = cast(TrainableEngine, run.engine).learner, state
        self._probe, self._given_target = options.kl_probe, None
        self._steers = self.undoes = False
        if isinstance(options, PolicyOptions) and options.kl_probe:
            self._given_target = options.target_kl
            self._steers = bool(options.target_kl) or "learning_rate" not in run.given
            can_afford = bool(options.target_kl) or self._learner.rescales
            self.undoes = self._steers and can_afford and options.updates_per_step == 1

    @property
    def scale(self) -> float:
        """What to multiply the scheduled rate by."""
        return self._state.rate_scale if self._steers else 1.0

    async def check(self, batch: Batch, scheduled: float, logprob_gap: float) -> dict[str, float]:
        """Measures the step that was just taken, corrects it if need be, and sets `scale`."""
        learner, state = self._learner, self._state
        size = await measure(learner, batch, self._probe)
        if not (size and self._steers):
            return {"step_kl": size.kl} if size else {}
        tokens = batch.trained_tokens / len(batch.rollouts)
        # A few tokens hold most of a gap, so its KL is several times the square of its mean.
        noise = 10 * logprob_gap**2
        target = Target(self._given_target or usual_target(tokens, state.step), scheduled, noise)
        for _ in range(_CORRECTIONS if self.undoes and learner.rescales else 0):
            if (factor := self._within_bounds(target.correction(size) or 1)) == 1:
                break
            await learner.rescale(factor)
            state.rate_scale *= factor
            size = await measure(learner, batch, self._probe) or size
        metrics = {"step_kl": size.kl, "target_kl": target.kl}
        metrics["rate_factor"] = scheduled * state.rate_scale
        state.rate_scale *= self._within_bounds(target.change(size))
        if self.undoes and target.is_far_exceeded(size):
            await learner.undo()
            metrics["steps_undone"] = 1
            logger.info("Step %d went too far, so it is undone, and the rate falls.", state.step)
        return metrics

    def _within_bounds(self, factor: float) -> float:
        return min(factor, max(_MOST_SCALE / self._state.rate_scale, 1))
