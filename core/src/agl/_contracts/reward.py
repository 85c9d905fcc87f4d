"""A reward scores the rollouts of a group. The setting `rewards` adds up such parts."""

import abc
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, ClassVar, Self

from pydantic import ConfigDict, Field, model_validator

from agl._contracts.engine import Helper
from agl._contracts.options import Options
from agl._contracts.trajectories import Trajectory


class RewardPart(Options):
    model_config = ConfigDict(extra="forbid")

    use: str
    """A reward's name, human, file.py:Class, or a rule as file.py:function."""
    name: str = ""
    weight: float = 1.0
    model: str | None = None
    engine: str | None = None
    endpoint: str | None = Field(default=None, exclude=True)  # it may hold a key
    rubric: str = ""
    share: float = Field(default=0.1, gt=0, le=1)
    settings: dict[str, Any] = Field(default={}, exclude=True)
    """For a plugin's reward."""

    @model_validator(mode="after")
    def _has_a_name(self) -> Self:
        self.name = self.name or self.use.rpartition(":")[2]
        return self


class ScoringError(Exception):
    """This group gets no score. The run goes on."""


class Reward(abc.ABC):
    """Built as `Reward(part)`, which raises UsageError if the part lacks something.

    A subclass needs only `score`.
    """

    only_ranks: ClassVar[bool] = False
    """True if its scores mean nothing outside their group. Then validation leaves it out."""

    def __init__(self, part: RewardPart) -> None:
        self.part = part

    async def start(self, device: str, helper: Callable[[], Awaitable[Helper]]) -> None:
        """Load what it needs. `helper` starts the part's `model` as a chat model."""
        return

    @abc.abstractmethod
    async def score(self, group: Sequence[Trajectory]) -> Sequence[float | Exception]:
        """For each rollout a number, or the error that scoring it raised, which fails it.

        Raises ScoringError if none can be scored.
        """
