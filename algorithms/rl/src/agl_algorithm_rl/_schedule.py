"""The learning rate, in a run's supervised stage and in the stage after it."""

import math

from agl import UsageError
from agl_algorithm_rl._options import LoopOptions
from agl_algorithm_rl._trainer_state import TrainerState


def reference_steps(options: LoopOptions, state: TrainerState, steps: int, share: float) -> int:
    """The first stage's length. Steps that are added on resuming go to the last stage."""
    if not options.reference or (options.reference_steps == 0 and not state.reference_steps):
        return 0
    if state.step and not state.reference_steps:
        raise UsageError("this run began with no supervised stage: for one, start a new --run")
    if state.step > state.reference_steps:
        return state.reference_steps
    if options.reference_steps is not None:
        return max(options.reference_steps, state.step)
    return (share < 1 and state.reference_steps) or math.ceil(share * steps)


def replanned(options: LoopOptions, state: TrainerState, steps: int, share: float) -> int:
    """The first stage's length, once the setting `minutes` has changed the run's."""
    is_over = state.step >= state.reference_steps + (share == 1)
    if is_over or options.reference_steps is not None:
        return state.reference_steps
    return max(state.step + 1, math.ceil(share * steps))


def rate_factor(step: int, steps: int, warmup: int, schedule: str) -> float:
    """What the peak is multiplied by at `step`, which counts from 1 to `steps`.

    It would be zero at step 0, and with decay one step after the last, so no step is wasted.
    """
    if step <= warmup:
        return step / warmup
    done = (step - warmup) / (steps + 1 - warmup)
    factors = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return factors[schedule]


def staged_rate_factor(
    options: LoopOptions, state: TrainerState, steps: int, *, undoes: bool
) -> float:
    """Each stage warms up and decays on its own. RL that can undo a step needs no warm-up."""
    step, first = state.step, state.reference_steps
    if step <= first:
        peak, steps = options.reference_rate, first
    else:
        peak, step, steps = 1.0, step - first, steps - first
    usual = 0 if undoes and state.step > first else min(steps // 10, 10)
    warmup = usual if options.warmup_steps is None else options.warmup_steps
    return peak * rate_factor(step, steps, warmup, options.lr_schedule)
