"""What a rollout earned. It holds facts alone: `returns` ranks them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Fault = Literal["policy", "world", "reward"]
"""Who caused a failure: the model's replies, something that they cannot have caused, or a reward
that gave no number."""

EXHAUSTED = ("context_length_exceeded", "call_limit_exceeded")
CRASHED = ("agent_error", "timeout", "process_died")


@dataclass(frozen=True)
class Earnings:
    """It has an `outcome` if the agent finished, and a `fault` if the rollout has no return."""

    outcome: float | None = None
    """What the agent returned."""
    step_rewards: list[float] = field(default_factory=list)
    """Those that `emit_reward` gave with no agent's name, in order."""
    agent_rewards: dict[str, float] = field(default_factory=dict)
    """The sum of those that it gave to each agent."""
    parts: dict[str, float] = field(default_factory=dict)
    """The score of each part of the setting `rewards`."""
    weighted_parts: float | None = None
    """Their weighted sum, which takes the place of the outcome."""
    human_scores: list[float] = field(default_factory=list)
    """Each score that a person gave it. The last one counts."""
    fault: Fault | None = None
    reason: str | None = None
    """Why it failed."""
    parts_error: str | None = None
    """What went wrong in a part of the setting `rewards`."""

    @property
    def emitted(self) -> list[float]:
        return [*self.step_rewards, *self.agent_rewards.values()]


def inferred(reward: float | None, reason: str | None, notes: Mapping[str, Any]) -> Earnings:
    """For a rollout that ended with no record. Store formats 1 and 2 kept these facts as notes."""
    if error := notes.get("reward_error"):
        reason = "reward_failed"
    scores = [*notes.get("earlier_scores", ()), notes.get("human_score")]
    return Earnings(
        outcome=reward,
        step_rewards=[notes["emitted"]] if notes.get("emitted") else [],
        parts=notes.get("rewards", {}),
        weighted_parts=notes.get("reward"),
        human_scores=[score for score in scores if score is not None],
        fault=_usual_fault(reason) if reason else None,
        reason=reason,
        parts_error=error,
    )


def _usual_fault(reason: str) -> Fault:
    if reason in (*EXHAUSTED, *CRASHED):
        return "policy"
    return "reward" if reason.startswith("reward_") else "world"
