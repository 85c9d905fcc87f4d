"""Ranks what rollouts earned. Training, validation and every choice of a best go through `rank`.

A return is the outcome plus every reward that was emitted, each counted once. A failure of the
policy's counts as a floor, which `group_floor` or `score_floor` gives. Any other is left out.
"""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from agl._contracts.earnings import EXHAUSTED, Earnings
from agl._contracts.options import ReturnOptions
from agl._contracts.rollouts import Rollout

Returns = Sequence[float | None]
_ROUNDING = 2e-6  # 16 steps of a float32 near 1


def add_up(outcome: float, rewards: Iterable[float]) -> float:
    """Sums are rounded, so that 0.1 + 0.2 ties with 0.3."""
    rewards = list(filter(None, rewards))
    return round(math.fsum([outcome, *rewards]), 12) if rewards else outcome


def earned_return(earned: Earnings) -> float | None:
    """None unless the rollout finished."""
    if earned.fault or earned.outcome is None:
        return None
    outcome = earned.outcome if earned.weighted_parts is None else earned.weighted_parts
    return add_up(outcome, earned.emitted)


def rank(earned: Earnings, options: ReturnOptions, floor: float | None) -> float | None:
    """What a rollout counts as. None if it is left out."""
    if earned.fault != "policy":
        return earned_return(earned)
    rule = options.exhausted_reward if earned.reason in EXHAUSTED else options.failure_reward
    if isinstance(rule, str):
        return floor if rule == "lowest" else None
    # If a failure kept its gains, looping would pay.
    return add_up(rule, (min(reward, 0.0) for reward in earned.emitted))


def group_floor(values: Returns) -> float | None:
    """The worst return less the range, or less 1 if they tie: returns 2 and 5 give -1."""
    if not (finished := [value for value in values if value is not None]):
        return None
    low, high = min(finished), max(finished)
    # Among large returns, a smaller gap would be taken for rounding.
    return low - max(1.0 if are_equal(finished) else high - low, 1e-3 * abs(low))


def score_floor(values: Iterable[float | None], lowest: float = 0.0) -> float:
    """The lowest of 0, `lowest` and these returns."""
    return min([0.0, lowest, *(value for value in values if value is not None)])


def return_of(rollout: Rollout) -> float | None:
    """The outcome plus all that was emitted. None if the rollout failed."""
    return earned_return(rollout.earnings)


def returns(
    rollouts: Sequence[Rollout], options: ReturnOptions, lowest: float = 0.0
) -> list[float | None]:
    """As a score counts them. `lowest` is the lowest return that was seen elsewhere."""
    floor = score_floor(map(return_of, rollouts), lowest)
    return [rank(rollout.earnings, options, floor) for rollout in rollouts]


def worst_case(values: Returns, lowest: float = 0.0) -> list[float]:
    """For choosing a checkpoint, a prompt or a model: any failure counts as the lowest return."""
    floor = score_floor(values, lowest)
    return [floor if value is None else value for value in values]


@dataclass(frozen=True)
class Standing:
    """How a checkpoint, a prompt or a model did on some tasks. `max` gives the first best one."""

    mean: float
    """Of the `worst_case`."""
    failures: int

    @classmethod
    def of_each(cls, candidates: Sequence[Returns]) -> list["Standing"]:
        """From each candidate's `return_of` its rollouts. Their failures share one floor."""
        floor = score_floor(value for values in candidates for value in values)
        return [
            cls(statistics.fmean(worst_case(values, floor)), list(values).count(None))
            for values in candidates
        ]

    def __lt__(self, other: "Standing") -> bool:
        if are_equal([self.mean, other.mean]):
            return self.failures > other.failures
        return self.mean < other.mean


def are_equal(values: Sequence[float]) -> bool:
    """Whether they differ by no more than rounding, in float32 too."""
    low, high = min(values), max(values)
    if math.isclose(low, high, rel_tol=1e-12, abs_tol=1e-15):
        return True
    is_close = math.isclose(low, high, rel_tol=_ROUNDING, abs_tol=_ROUNDING)
    return is_close and not all(map(_is_round, values))


def reaches(value: float, target: float) -> bool:
    return value >= target or are_equal([value, target])


def _is_round(value: float) -> bool:
    """Numbers such as 3e-7 and 1000001 were meant: rounding errors have many digits."""
    return value == round(value) or math.isclose(value, float(f"{value:.4g}"), rel_tol=1e-12)
