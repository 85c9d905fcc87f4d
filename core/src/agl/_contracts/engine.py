"""An engine answers model calls. A trainable one also takes gradient steps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from agl._contracts.chat import ChatRequest, Completion
from agl._contracts.trajectories import Triplet


@dataclass(frozen=True)
class EngineSpec:
    model: str
    """A name or a folder. A run folder has been resolved to what the engine saved in it."""
    endpoint: str | None = None
    device: str = "auto"
    seed: int = 0
    training: bool = False
    pins: Mapping[str, str] = field(default_factory=dict)
    """What `Pins.pins` gave in the run that is resumed, or that made the model."""
    request_defaults: Mapping[str, Any] = field(default_factory=dict)
    """For an export: the `extra` fields of the run's calls. Its template is to default to them."""


class Engine(Protocol):
    """Answers model calls. Built as `Engine(spec, options)`, which checks but loads nothing."""

    async def start(self) -> None: ...

    async def close(self) -> None: ...

    async def complete(self, request: ChatRequest) -> Completion:
        """Raises RequestError or EngineError. Cancelled when the agent hangs up."""
        ...


@runtime_checkable
class TrainableEngine(Engine, Protocol):
    """All that GRPO needs, with one of the two ways to step: `TakesGradients` or `TakesLosses`.

    Calls in flight finish before the weights change, and new ones wait.
    """

    def version(self) -> int:
        """The policy version of the weights as they are now. Each step adds one."""
        ...

    async def logprobs(self, triplets: Sequence[Triplet]) -> list[list[float]]:
        """Score responses under the current weights, each at its own temperature."""
        ...

    async def save(self, folder: Path) -> None:
        """Write the weights and the optimizer's state. The folder then serves as a model."""
        ...

    async def load(self, folder: Path) -> None: ...


class Helper(Protocol):
    """A started engine, whose calls count against the run's budgets. The run closes it."""

    async def complete(self, request: ChatRequest) -> Completion: ...
