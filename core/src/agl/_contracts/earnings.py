"""What a rollout earned. These are only facts: `returns.rank` turns them into a number."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Fault = Literal["policy", "world", "reward"]
"""The cause of a failure: the model's replies ("policy"), something outside the model such as a
network error ("world"), or a reward that gave no number ("reward")."""

EXHAUSTED = ("context_length_exceeded", "call_limit_exceeded")
CRASHED = ("agent_error", "timeout", "process_died")


@dataclass(frozen=True)
class Earnings:
    """It has an `outcome` if the agent finished, and a `fault` if the rollout has no return."""

    outcome: float | None = None
    """What the agent returned."""
    step_rewards: list[float] = field(default_factory=list)
    """The values passed to `emit_reward` without an agent, in order."""
    agent_rewards: dict[str, float] = field(default_factory=dict)
    """For each agent, the sum of the values passed to `emit_reward` with its name."""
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
    """Builds the record for a rollout that has none. Formats 1 and 2 kept it in the notes."""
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
