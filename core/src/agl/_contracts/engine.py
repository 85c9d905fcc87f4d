"""An engine answers model calls. A trainable one is a sampler and a learner."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from agl._contracts.chat import ChatRequest, Completion
from agl._contracts.learner import Learner
from agl._contracts.sampler import Sampler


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
    key_variable: str = "AGL_ENDPOINT_KEY"
    """The environment variable that holds the endpoint's key."""


class Engine(Protocol):
    """Answers model calls. Built as `Engine(spec, options)`, which checks but loads nothing."""

    async def start(self) -> None: ...

    async def close(self) -> None: ...

    async def complete(self, request: ChatRequest) -> Completion:
        """Raises RequestError or EngineError. Cancelled when the agent hangs up."""
        ...


@runtime_checkable
class TrainableEngine(Engine, Protocol):
    """An engine that is one sampler and one learner. It starts and closes both."""

    @property
    def sampler(self) -> Sampler: ...

    @property
    def learner(self) -> Learner: ...


class Helper(Protocol):
    """A started engine, whose calls count against the run's budgets. The run closes it."""

    async def complete(self, request: ChatRequest) -> Completion: ...
