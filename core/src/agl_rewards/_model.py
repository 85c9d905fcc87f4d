"""A reward model, which gives a conversation one number."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from agl import UsageError
from agl.plugin import (
    Helper,
    RequestError,
    Reward,
    RewardPart,
    ScoringError,
    Trajectory,
    capabilities,
    load_plugin,
)


class RewardModel(Reward):
    def __init__(self, part: RewardPart) -> None:
        if not part.model:
            raise UsageError("rewards: a part that uses a model needs `model`")
        self._part = part
        self._lock = asyncio.Lock()

    async def start(self, device: str, helper: Callable[[], Awaitable[Helper]]) -> None:
        part = self._part
        engine_class = load_plugin("engine", part.engine or "torch")
        if not isinstance(engine_class, capabilities.RunsRewardModels):
            raise UsageError(
                f"the reward {part.name!r}: the {part.engine} engine runs no reward model; "
                "leave `engine` out, or ask a chat model with `use: judge`"
            )
        self._score = engine_class.reward_model(part.model or "", device)

    async def score(self, group: Sequence[Trajectory]) -> list[float]:
        try:
            async with self._lock:
                return [await asyncio.to_thread(self._score, each.conversation()) for each in group]
        except RequestError as error:
            raise ScoringError(str(error)) from None
