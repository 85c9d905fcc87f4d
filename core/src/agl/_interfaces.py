"""What each of the six kinds of plugin provides."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, runtime_checkable

from agl._types import (
    Attempt,
    ChatRequest,
    Claim,
    Completion,
    Filter,
    Message,
    Outcome,
    Resource,
    Rollout,
    Span,
    Task,
    Triplet,
)

if TYPE_CHECKING:
    from agl._run import Run
    from agl._tracing import OpenSpan


class Adapter(Protocol):
    """Traces one framework. Built with no arguments, once in each runner."""

    def install(self) -> None: ...

    def uninstall(self) -> None: ...

    def current_span(self) -> "OpenSpan | None":
        """The innermost span that this adapter has open around the calling code."""
        ...


class Store(Protocol):
    """Durable state, built from its URL. A write returns once committed, and may be repeated.

    Calls raise StoreUnavailableError while the database is away, and work again once it is back.
    """

    async def open(self) -> None: ...

    async def close(self) -> None: ...

    async def enqueue(self, rollouts: Sequence[Rollout]) -> None: ...

    async def claim(self, run: str, runner: str, limit: int, lease: float) -> list[Claim]:
        """Start an attempt at up to `limit` queued rollouts, oldest first."""
        ...

    async def renew(self, attempt_ids: Sequence[str], lease: float) -> list[str]:
        """Extend leases, and return the attempts that are still live."""
        ...

    async def expire(self, run: str) -> list[str]:
        """End the attempts whose lease ran out. Returns the rollouts that have no try left."""
        ...

    async def authorize(self, key: str) -> Claim | None:
        """The live attempt that this key opens."""
        ...

    async def add_spans(self, attempt_id: str, spans: Sequence[Span]) -> None:
        """Raises StaleAttemptError unless the attempt is live. One too large is a RequestError."""
        ...

    async def finish(self, attempt_id: str, outcome: Outcome) -> str | None:
        """Returns the rollout's id if this very call ended it.

        Raises StaleAttemptError unless the attempt is live, or already ended this way.
        """
        ...

    async def account(self, verdicts: Mapping[str, str | None]) -> None:
        """Record for each rollout id why it was left out, or None if it was trained on."""
        ...

    async def annotate(self, notes: Mapping[str, Mapping[str, Any]]) -> None:
        """For each rollout id, set these of its notes, and keep its others."""
        ...

    async def rewind(self, run: str, step: int | None) -> None:
        """Cancel unfinished rollouts. Given a step, also disown all training done after it."""
        ...

    async def unfinished(self, run: str) -> int: ...

    async def rollouts(self, ids: Sequence[str]) -> list[Rollout]: ...

    async def scan(
        self,
        run: str,
        where: Filter | None = None,
        *,
        after: str | None = None,
        limit: int = 500,
        backwards: bool = False,
    ) -> list[Rollout]:
        """A page of rollouts in the order enqueued, following the one whose id is `after`."""
        ...

    async def attempts(self, rollout_id: str) -> list[Attempt]: ...

    async def spans(self, attempt_id: str, kind: str | None = None) -> list[Span]: ...

    async def count(self, run: str, by: Literal["status", "reason", "dropped"]) -> dict[str, int]:
        """Rollouts for each value of one field."""
        ...

    async def runs(self, limit: int) -> list[str]:
        """Their ids, starting with the one that enqueued last."""
        ...

    async def rewards(self, run: str, limit: int) -> list[float]:
        """Those of the rollouts that succeeded, starting with the one enqueued last."""
        ...

    async def put_resource(self, run: str, resource: Resource) -> None: ...

    async def resource(self, run: str, name: str, version: int) -> Resource: ...

    async def put_metrics(self, run: str, step: int, values: Mapping[str, float]) -> None: ...

    async def metrics(self, run: str) -> dict[int, dict[str, float]]:
        """Values by name for each step, in step order."""
        ...


@dataclass(frozen=True)
class EngineSpec:
    model: str
    """A name or a folder. A run folder has been resolved to what the engine saved in it."""
    endpoint: str | None = None
    device: str = "auto"
    seed: int = 0
    training: bool = False


class Engine(Protocol):
    """Answers model calls. Built as `Engine(spec, options)`, which checks but loads nothing.

    It may have `queued(conversation)`: the seconds that those calls have waited for their turn so
    far. They do not count against the attempt's time-out.
    """

    async def start(self) -> None: ...

    async def close(self) -> None: ...

    async def complete(self, request: ChatRequest) -> Completion:
        """Raises RequestError or EngineError. Cancelled when the agent hangs up."""
        ...


TokenLoss = Callable[[int, Any, Any], Any]
"""(a triplet's index, its response's log-probabilities, their entropies) to a scalar tensor."""


@runtime_checkable
class TrainableEngine(Engine, Protocol):
    """Calls in flight finish before the weights change, and new ones wait."""

    def version(self) -> int:
        """The policy version of the weights as they are now."""
        ...

    def encode(self, request: ChatRequest, reply: Message) -> Triplet:
        """A reply that someone else wrote, as tokens to imitate. Raises RequestError."""
        ...

    async def update(self, triplets: Sequence[Triplet], loss: TokenLoss) -> dict[str, float]:
        """Take one gradient step on the sum of the triplets' losses."""
        ...

    async def keep_reference(self) -> None:
        """Keep a copy of the weights as they are now, to score against later."""
        ...

    async def logprobs(
        self, triplets: Sequence[Triplet], *, reference: bool = False
    ) -> list[list[float]]:
        """Score responses under the current weights, or under the reference."""
        ...

    async def states(self, triplets: Sequence[Triplet]) -> list[Any]:
        """For each response, the last hidden state before each token, as a tensor on the CPU."""
        ...

    async def save(self, folder: Path) -> None:
        """Write the weights and the optimizer's state. The folder then serves as a model."""
        ...

    async def load(self, folder: Path) -> None: ...

    async def export(self, folder: Path) -> None:
        """Write the spec's model as a self-contained Hugging Face folder. Needs no `start`."""
        ...


class Device(Protocol):
    """One kind of hardware. Built with no arguments."""

    priority: ClassVar[int]
    """`--device auto` takes the highest that is available."""
    collective_backend: ClassVar[str]

    def missing(self) -> str | None:
        """What to install or attach before it works. None if it is available."""
        ...

    def setup(self) -> str:
        """Prepare this process, and return the name of the torch device."""
        ...

    def dtype(self) -> Literal["float32", "bfloat16"]:
        """The fastest type to compute in."""
        ...

    def memory(self) -> int:
        """Free bytes."""
        ...

    def settings(self, library: Literal["verl", "vllm"]) -> dict[str, Any]:
        """verl's by dotted key, or the flags of `vllm serve`. UsageError if it cannot run here."""
        ...


class Algorithm(Protocol):
    """Improves resources. Built as `Algorithm(options)`.

    One that samples by itself also has `engine(spec)`, which builds the run's engine.
    One that trains on `Run.reviewed` sets `takes_reviews = True`.
    """

    needs: ClassVar[Literal["text", "tokens", "gradients"]]
    """What the engine must provide. Each includes those before it."""

    def check(self, train_tasks: Sequence[Task], val_tasks: Sequence[Task]) -> None:
        """Raise UsageError if the settings do not suit the data. No model has loaded yet."""
        ...

    async def train(self, run: "Run") -> None: ...


@dataclass(frozen=True)
class RunnerSpec:
    """All that a runner needs. It is JSON, unless `agent` is a function."""

    run: str
    store: str = field(repr=False)
    gateway: str
    agent: str | Callable[..., Any] | None = None
    command: str | None = None
    reward: str | Callable[..., Any] | None = None
    concurrency: int = 64
    lease: float = 30.0
    adapters: list[str] | None = None
    """None means all that are installed."""
    python: str | None = None
    """The interpreter of the agent's environment, if it is not this one."""


class Executor(Protocol):
    """Keeps runners alive. Built as `Executor(spec, (fewest, most), log_file)`.

    With no log file, what the agent prints goes to standard error.
    """

    async def start(self) -> None:
        """Return once the agent is loaded. Raises UsageError if it cannot be."""
        ...

    async def watch(self) -> None:
        """Scale and replace runners until cancelled. Raises AGLError if they keep failing."""
        ...

    async def stop(self) -> None: ...
