"""How outcomes, step rewards, agents' rewards and failures become a return.

A return is the outcome plus every reward that was emitted, each counted once. A rollout that failed
has a stand-in for its outcome, and keeps its penalties but none of its gains.
"""

import math
from collections.abc import Callable, Iterable, Sequence

from agl._contracts.options import ReturnOptions
from agl._contracts.rollouts import CRASHED, Rollout

Floor = Callable[[Sequence[float]], float | None]
"""From the returns of the rollouts that finished, to what the rule `lowest` gives a failure."""


def kept(reward: float, rollout: Rollout) -> float:
    """What counts of an emitted reward. If a failure kept its gains, looping would pay."""
    return reward if rollout.reward is not None else min(reward, 0.0)


def add_up(outcome: float, rewards: Iterable[float]) -> float:
    """Sums are rounded, so that 0.1 + 0.2 ties with 0.3."""
    rewards = list(filter(None, rewards))
    return round(math.fsum([outcome, *rewards]), 12) if rewards else outcome


def outcomes(
    rollouts: Sequence[Rollout], emitted: Sequence[float], options: ReturnOptions, floor: Floor
) -> list[float | None]:
    """Each rollout's outcome or its stand-in. None for one that is left out."""
    pairs = zip(rollouts, emitted, strict=True)
    lowest = floor([add_up(r.reward, [extra]) for r, extra in pairs if r.reward is not None])

    def outcome(rollout: Rollout) -> float | None:
        if not (rollout.exhausted or rollout.reason in CRASHED):
            return rollout.reward
        rule = options.exhausted_reward if rollout.exhausted else options.failure_reward
        return {"lowest": lowest, "drop": None}[rule] if isinstance(rule, str) else rule

    return list(map(outcome, rollouts))


def below_all(finished: Sequence[float]) -> float | None:
    """The floor in a group: as far below the worst as the best is above it, or 1 if they tie."""
    if not finished:
        return None
    return min(finished) - (1.0 if are_equal(finished) else max(finished) - min(finished))


def returns(
    rollouts: Sequence[Rollout], options: ReturnOptions, lowest: float = 0.0
) -> list[float | None]:
    """As a score counts them. Its floor is the least of `lowest` and all that were earned."""
    emitted = [rollout.emitted for rollout in rollouts]
    found = outcomes(rollouts, emitted, options, lambda finished: min([lowest, *finished]))
    pairs = zip(found, emitted, strict=True)
    return [None if outcome is None else add_up(outcome, [extra]) for outcome, extra in pairs]


def return_of(rollout: Rollout) -> float | None:
    """The outcome plus all that was emitted. None if the rollout failed."""
    return None if rollout.reward is None else add_up(rollout.reward, [rollout.emitted])


def worst_case(values: Sequence[float | None], lowest: float = 0.0) -> list[float]:
    """For choosing a checkpoint, a prompt or a model: any failure counts as the lowest return."""
    floor = min([lowest, *(value for value in values if value is not None)])
    return [floor if value is None else value for value in values]


def are_equal(values: Sequence[float]) -> bool:
    return math.isclose(min(values), max(values), rel_tol=1e-12, abs_tol=1e-15)
