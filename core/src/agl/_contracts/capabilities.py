"""What a plugin may offer beyond its kind's protocol. To offer one, it just has the methods."""

from collections.abc import Callable, Mapping
from typing import Protocol, runtime_checkable

from agl._contracts.chat import ChatRequest, Completion, Delta, Message
from agl._contracts.engine import Engine, EngineSpec
from agl._contracts.trajectories import Triplet


@runtime_checkable
class Renders(Protocol):
    """An engine that applies the chat template itself."""

    def encode(self, request: ChatRequest, reply: Message) -> Triplet:
        """A reply that someone else wrote, as tokens to imitate. Raises RequestError."""
        ...

    def count_tokens(self, request: ChatRequest) -> int: ...


@runtime_checkable
class Decodes(Protocol):
    def decode(self, ids: list[int]) -> str:
        """With the special tokens. Needs no `start`."""
        ...


@runtime_checkable
class Pins(Protocol):
    def pins(self) -> Mapping[str, str]:
        """What it found that could change, such as a hub model's commit, by name. No secrets.

        The run keeps them, and gives them back in `EngineSpec.pins`.
        """
        ...


@runtime_checkable
class HasPolicies(Protocol):
    def policy_of(self, agent: str | None) -> str | None:
        """Which adapter answers that agent. None for the frozen base."""
        ...


@runtime_checkable
class Streams(Protocol):
    async def stream(self, request: ChatRequest, on_delta: Callable[[Delta], None]) -> Completion:
        """As `complete`. Meanwhile it calls `on_delta` with each piece, on the event loop."""
        ...


@runtime_checkable
class RunsRewardModels(Protocol):
    """An engine's class."""

    def reward_model(self, model: str, device: str) -> Callable[[list[Message]], float]: ...


@runtime_checkable
class BringsEngine(Protocol):
    """An algorithm that samples by itself."""

    def make_engine(self, spec: EngineSpec) -> Engine: ...
