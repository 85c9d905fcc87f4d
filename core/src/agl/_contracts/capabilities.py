"""What a plugin may offer beyond its kind's protocol. To offer one, it just has the methods."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Protocol, runtime_checkable

from agl._contracts.chat import ChatRequest, Completion, Delta, Message
from agl._contracts.engine import Engine, EngineSpec
from agl._contracts.store import Store
from agl._contracts.trajectories import Triplet

TokenLoss = Callable[[int, Any, Any], Any]
"""(a triplet's index, its response's log-probabilities, their entropies) to a scalar tensor."""


@runtime_checkable
class TakesGradients(Protocol):
    async def apply_gradients(
        self, triplets: Sequence[Triplet], gradients: Sequence[Sequence[float]]
    ) -> dict[str, float]:
        """Take one step, given the loss's derivative by each response token's log-probability.

        That is a step on the loss `sum(gradient * logprob)`. It needs no tensors.
        """
        ...


@runtime_checkable
class TakesLosses(Protocol):
    async def update(self, triplets: Sequence[Triplet], loss: TokenLoss) -> dict[str, float]:
        """Take one step on the sum of the triplets' losses. It saves a pass, and has entropies."""
        ...


@runtime_checkable
class ScalesLearningRate(Protocol):
    def scale_learning_rate(self, factor: float) -> None:
        """From now on, steps use its learning rate times this."""
        ...


@runtime_checkable
class KeepsReference(Protocol):
    async def keep_reference(self) -> None:
        """Keep a copy of the weights as they are now, for DPO and the KL term to score against."""
        ...

    async def logprobs(
        self, triplets: Sequence[Triplet], *, reference: bool = False
    ) -> list[list[float]]: ...


@runtime_checkable
class HasStates(Protocol):
    async def states(self, triplets: Sequence[Triplet]) -> list[Any]:
        """For each response, the last hidden state before each token, as a tensor on the CPU."""
        ...


@runtime_checkable
class Encodes(Protocol):
    def encode(self, request: ChatRequest, reply: Message) -> Triplet:
        """A reply that someone else wrote, as tokens to imitate. Raises RequestError."""
        ...


@runtime_checkable
class Exports(Protocol):
    async def export(self, folder: Path) -> None:
        """Write the spec's model as a self-contained Hugging Face folder. Needs no `start`."""
        ...


@runtime_checkable
class ExportsVariants(Protocol):
    async def export_as(self, folder: Path, dtype: str | None, *, adapter: bool) -> None:
        """As `export`, in this torch dtype; with `adapter`, only LoRA's weights."""
        ...


@runtime_checkable
class Pins(Protocol):
    def pins(self) -> Mapping[str, str]:
        """What it found that could change, such as a hub model's commit, by name. No secrets.

        The run keeps them, and gives them back in `EngineSpec.pins`.
        """
        ...


@runtime_checkable
class Streams(Protocol):
    async def stream(self, request: ChatRequest, on_delta: Callable[[Delta], None]) -> Completion:
        """As `complete`. Meanwhile it calls `on_delta` with each piece, on the event loop."""
        ...


@runtime_checkable
class CountsTokens(Protocol):
    def count_tokens(self, request: ChatRequest) -> int: ...


@runtime_checkable
class Decodes(Protocol):
    def decode(self, ids: list[int]) -> str:
        """With the special tokens. Needs no `start`."""
        ...


@runtime_checkable
class ReportsQueue(Protocol):
    def queued(self, conversation: str) -> float:
        """The seconds that these calls have waited so far. They do not count towards a time-out."""
        ...


@runtime_checkable
class RunsRewardModels(Protocol):
    """An engine's class."""

    def reward_model(self, model: str, device: str) -> Callable[[list[Message]], float]: ...


@runtime_checkable
class KeepsImages(Protocol):
    """A store. In one without this, each task and span holds its own copy of an image."""

    async def put_image(self, digest: str, data: bytes) -> None:
        """Keep a file of up to 15 MB under its SHA-256, in hex. Repeating it changes nothing."""
        ...

    async def image(self, digest: str) -> bytes:
        """Raises KeyError if there is none."""
        ...


@runtime_checkable
class BringsEngine(Protocol):
    """An algorithm that samples by itself."""

    def engine(self, spec: EngineSpec) -> Engine: ...


@runtime_checkable
class TakesReviews(Protocol):
    """An algorithm that trains on `Run.reviewed`."""

    takes_reviews: Literal[True]


@runtime_checkable
class AddsRoutes(Protocol):
    """A command whose pages `agl serve` shows too."""

    def routes(self, store: Store, service: Any) -> list[Any]:
        """aiohttp's, given the server's `HTTPService`."""
        ...

    def operations(self) -> list[tuple[str, str, Any]]:
        """For the OpenAPI document: (a path, what it does, its body's pydantic model or None)."""
        ...
