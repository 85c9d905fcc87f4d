"""Decides a rollout's reward from what the agent returned and emitted."""

import math
import reprlib
from collections.abc import Sequence
from typing import Any

from agl._contracts.rollouts import Outcome


def as_number(value: Any) -> float | None:
    """A finite number as a float, NumPy's and torch's included. Text is never a number."""
    if isinstance(value, str | bytes) or not hasattr(value, "__float__"):
        return None
    try:
        number = float(value)
    except Exception:
        return None
    return number if math.isfinite(number) else None


def judge(returned: Any, emitted: Sequence[tuple[Any, str | None]]) -> Outcome:
    values = [value for value, _ in emitted]
    if returned is None:
        returned = next((value for value, agent in reversed(emitted) if agent is None), None)
    if returned is None:
        error = "the reward is None: return a number, or call agl.emit_reward"
        return Outcome(reason="reward_missing", error=error)
    for value in (returned, *values):
        if as_number(value) is None:
            shown = reprlib.repr(value)
            if isinstance(value, float):
                return Outcome(reason="reward_not_finite", error=f"the reward is {shown}")
            return Outcome(reason="reward_not_a_number", error=f"the reward {shown} is no number")
    return Outcome(reward=as_number(returned))
