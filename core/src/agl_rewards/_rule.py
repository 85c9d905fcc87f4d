"""A function of the user's: (task, messages) to a number."""

import asyncio
import inspect
from collections.abc import Sequence

from agl import UsageError
from agl.plugin import Reward, RewardPart, Trajectory, load_function


class Rule(Reward):
    def __init__(self, part: RewardPart) -> None:
        self._function = load_function(part.use)
        try:
            inspect.signature(self._function).bind("task", "messages")
        except TypeError:
            raise UsageError(f"{part.use} must take (task, messages)") from None

    async def score(self, group: Sequence[Trajectory]) -> list[float | Exception]:
        return await asyncio.gather(*map(self._score_one, group))

    async def _score_one(self, trajectory: Trajectory) -> float | Exception:
        try:
            value = await asyncio.to_thread(
                self._function, trajectory.rollout.task, trajectory.conversation()
            )
            return await value if inspect.isawaitable(value) else value
        except Exception as error:
            return error
