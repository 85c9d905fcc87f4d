"""Credit assignment: shares a rollout's advantage among its calls."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence

from agl import AGLError, UsageError
from agl.plugin import load_function
from agl_algorithm_rl._options import AdvantageOptions

Credit = Callable[[float, list[float]], Sequence[float]]
"""(the outcome's advantage, each call's advantage from its step rewards) to each call's in all."""


def equal(outcome: float, steps: list[float]) -> list[float]:
    return [outcome + sum(steps)] * len(steps)


def discounted(outcome: float, steps: list[float], gamma: float) -> list[float]:
    """`G[t] = steps[t] + gamma * G[t + 1]`, with the outcome added to the last step."""
    shares = [outcome + steps[-1]]
    for step in reversed(steps[:-1]):
        shares.append(step + gamma * shares[-1])
    return shares[::-1]


def mixed(outcome: float, steps: list[float], outcome_weight: float) -> list[float]:
    return [outcome_weight * outcome + (1 - outcome_weight) * step for step in steps]


def smoothed(rewards: Sequence[float], smoothing: float) -> list[float]:
    """Moves this share of each step's reward to the step before it. The sum stays the same."""
    kept, handed = [], 0.0
    for reward in reversed(rewards[1:]):
        kept.append((1 - smoothing) * (reward + handed))
        handed = smoothing * (reward + handed)
    return [rewards[0] + handed, *reversed(kept)]


def choose(options: AdvantageOptions) -> Credit:
    built_in: dict[str, Credit] = {
        "equal": equal,
        "discounted": functools.partial(discounted, gamma=options.gamma),
        "mixed": functools.partial(mixed, outcome_weight=options.outcome_weight),
    }
    return built_in.get(options.credit) or _users_own(options.credit)


def _users_own(target: str) -> Credit:
    function = load_function(target)
    try:
        inspect.signature(function).bind("outcome", "steps")
    except TypeError:
        raise UsageError(f"{target} must take (outcome, steps)") from None

    def checked(outcome: float, steps: list[float]) -> list[float]:
        shares = [float(share) for share in function(outcome, list(steps))]
        if len(shares) != len(steps) or not all(map(math.isfinite, shares)):
            raise AGLError(f"{target} gave {shares} for {len(steps)} calls: give a number for each")
        return shares

    return checked
