"""A sampler turns a prompt's tokens into replies' tokens."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from agl._contracts.learner import Weights


@dataclass(frozen=True)
class TokenRequest:
    prompt_ids: list[int]
    max_tokens: int
    stop_ids: Collection[int] = ()
    """A reply ends with the first of these, which it includes."""
    n: int = 1
    temperature: float = 1.0
    """0 takes the likeliest token."""
    top_p: float = 1.0
    seed: int = 0
    schema: dict[str, Any] | None = None
    """A JSON schema or a grammar. Hold the reply to it, or raise RequestError."""
    images: Sequence[str] = field(default=(), repr=False)
    """The URL of each image that the prompt's tokens stand for."""
    policy: str | None = ""
    """Which of several adapters answers. None for the frozen base."""
    conversation: str = ""
    """Calls that share it share a prefix, so one server should answer them all."""
    stop: Sequence[str] = ()
    """Text at which a server may stop early. It need not: the engine cuts the reply there."""
    on_token: Callable[[int, list[int]], bool] | None = field(default=None, repr=False)
    """Call it after each token, from any thread, with the reply's index and its tokens so far.

    It streams them, and returns True if the reply may end. A sampler that cannot may ignore it.
    """


@dataclass(frozen=True)
class Sample:
    """One reply."""

    ids: list[int]
    logprobs: list[float]
    """One for each token, after temperature and any schema, and before `top_p`."""
    version: int
    """Of the weights that sampled every one of its tokens."""


class Sampler(Protocol):
    """Building one checks its settings, and loads nothing."""

    async def start(self) -> None:
        """Load the spec's model, as version 0."""

    async def close(self) -> None: ...

    async def sample(self, request: TokenRequest) -> list[Sample]:
        """`request.n` replies. Cancelled when the agent hangs up."""
        ...

    async def load(self, weights: Weights) -> None:
        """Sample from these weights from now on. Calls in flight finish on the old ones."""
        ...
