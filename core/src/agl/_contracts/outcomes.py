"""Decides a rollout's reward from what the agent returned and emitted."""

import math
import reprlib
from collections.abc import Sequence
from typing import Any

from agl._contracts.earnings import Earnings, Fault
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


Emitted = Sequence[tuple[Any, str | None]]
"""Each (value, agent) that was given to `emit_reward`, unchecked."""


def outcome_of(returned: Any, emitted: Emitted) -> Outcome:
    """The outcome of an attempt whose agent returned without an error."""
    emitted = list(emitted)
    unnamed = [index for index, (_, agent) in enumerate(emitted) if not agent]
    if returned is None and unnamed:
        returned, _ = emitted.pop(unnamed[-1])
    if returned is None:
        error = "the reward is None: return a number, or call agl.emit_reward"
        return failure("reward", "reward_missing", error)
    for value in (returned, *(value for value, _ in emitted)):
        if as_number(value) is None:
            shown = reprlib.repr(value)
            if isinstance(value, float):
                return failure("reward", "reward_not_finite", f"the reward is {shown}")
            return failure("reward", "reward_not_a_number", f"the reward {shown} is no number")
    reward = as_number(returned)
    return Outcome(reward, earnings=Earnings(reward, *_by_kind(emitted)))


def failure(
    fault: Fault, reason: str, error: str | None, emitted: Emitted = (), *, retry: bool = False
) -> Outcome:
    earned = Earnings(None, *_by_kind(emitted), fault=fault, reason=reason)
    return Outcome(None, reason, error, retry, earned)


def _by_kind(emitted: Emitted) -> tuple[list[float], dict[str, float]]:
    """The step rewards, and the sum for each agent."""
    steps, by_agent = [], {}
    for value, agent in emitted:
        if (number := as_number(value)) and agent:
            by_agent[str(agent)] = by_agent.get(str(agent), 0.0) + number
        elif number:
            steps.append(number)
    return steps, by_agent
