"""The reward that the agent itself returned."""

from collections.abc import Sequence

from agl.plugin import Reward, Trajectory


class AgentReward(Reward):
    async def score(self, group: Sequence[Trajectory]) -> list[float]:
        return [each.rollout.reward or 0.0 for each in group]
