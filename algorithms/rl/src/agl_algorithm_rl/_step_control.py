"""Steers the learning rate by how far each step moves the policy, and undoes a step too far."""

import logging
from collections.abc import Awaitable, Callable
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
_FAR_TOO_FAR = 8  # times the target
_MOST_GROWTH, _MOST_SCALE = 3, 30
_TRIES = 3

Update = Callable[[Batch, float], Awaitable[dict[str, float]]]


@dataclass(frozen=True)
class Target:
    kl: float
    """In nats a token, at the peak of the schedule."""
    noise: float = 0.0
    """The KL that rounding alone may show, as in bfloat16."""

    def is_far_exceeded(self, size: StepSize) -> bool:
        return size.kl > _FAR_TOO_FAR * max(self.kl, self.noise) or size.broken > 0.5

    def change(self, size: StepSize, scheduled: float) -> float:
        """What to multiply the rate by. KL grows with the square of the step."""
        goal = self.kl * scheduled**2  # or the steering would cancel warm-up and decay
        wanted = (max(goal, self.noise) / max(size.kl, 1e-12)) ** 0.5
        if self.is_far_exceeded(size):
            return min(max(wanted, 0.1), 0.5)
        # Half of the way, on a log scale: one step's KL is a noisy figure.
        return min(wanted**0.5, _MOST_GROWTH if goal > self.noise else 1)


def usual_target(tokens_a_rollout: float, step: int) -> float:
    peak = min(_NATS_A_ROLLOUT / tokens_a_rollout, _MOST_NATS_A_TOKEN)
    return peak / (1 + (step - 1) / _HALVING_STEPS)


class StepControl:
    def __init__(self, run: Run, state: TrainerState, options: LoopOptions) -> None:
        self._engine, self._state = cast(TrainableEngine, run.engine), state
        self._probe, self._given_target = options.kl_probe, None
        self._steers = self.undoes = False
        if isinstance(options, PolicyOptions) and options.kl_probe:
            self._given_target = options.target_kl
            self._steers = bool(options.target_kl) or "learning_rate" not in run.given
            can_afford = bool(options.target_kl) or self._engine.learner.undoes_cheaply
            self.undoes = self._steers and can_afford and options.updates_per_step == 1

    async def step(self, update: Update, batch: Batch, scheduled: float) -> dict[str, float]:
        state, learner, metrics = self._state, self._engine.learner, {}
        for undone in range(1, _TRIES + 1):
            factor = metrics["rate_factor"] = scheduled * (state.rate_scale if self._steers else 1)
            metrics |= await update(batch, factor)
            if not (size := await measure(learner, batch, self._probe)):
                break
            metrics["step_kl"] = size.kl
            if not self._steers:
                break
            target = self._target(batch, metrics["logprob_gap"])
            metrics["target_kl"] = target.kl
            state.rate_scale = min(state.rate_scale * target.change(size, scheduled), _MOST_SCALE)
            if not (self.undoes and target.is_far_exceeded(size)):
                break
            await learner.undo()
            await self._engine.sampler.load(learner)
            metrics["steps_undone"] = undone
            logger.info("Step %d went too far, so it is undone, and the rate falls.", state.step)
        return metrics

    def _target(self, batch: Batch, logprob_gap: float) -> Target:
        tokens = sum(len(call.response_ids) for call in batch.triplets) / len(batch.rollouts)
        # A few tokens hold most of a gap, so its KL is several times the square of its mean.
        noise = 10 * logprob_gap**2
        return Target(self._given_target or usual_target(tokens, self._state.step), noise)
