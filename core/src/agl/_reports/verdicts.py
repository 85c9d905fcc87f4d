"""Whether a rollout was right. The store's "succeeded" says only that its agent finished."""

from typing import Any, Literal

from pydantic import Field

from agl._contracts.options import ScoreOptions
from agl._contracts.returns import reaches, return_of
from agl._contracts.rollouts import Rollout

Verdict = Literal["right", "partly_right", "wrong"]


class VerdictOptions(ScoreOptions):
    """The stored settings that a reader needs."""

    success_reward: float = 1.0
    rewards: list[Any] = Field(default=[])

    def awaits_parts(self, rollout: Rollout) -> bool:
        """Whether its agent has finished, but the judge or the reward's parts have not."""
        earned = rollout.stored_earnings
        has_parts = bool(self.judge or self.rewards)
        return has_parts and earned is not None and not (earned.fault or earned.parts)

    def verdict(self, rollout: Rollout) -> Verdict | None:
        """None under a judge, for a conversation in use, and where one agent beat another."""
        if self.judge or rollout.is_from_use or self.awaits_parts(rollout):
            return None
        if (value := return_of(rollout)) is None:
            return "wrong" if rollout.earnings.fault == "policy" else None
        own = rollout.earnings.agent_rewards.values()
        if min(own, default=0) < 0 < max(own):
            return None
        if reaches(value, self.success_reward):
            return "right"
        return "partly_right" if value > 0 else "wrong"
