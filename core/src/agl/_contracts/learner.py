"""A learner scores tokens, and changes its weights to lower a loss."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from agl._contracts.errors import UsageError
from agl._contracts.trajectories import Triplet


class Loss(Protocol):
    """The sum of one term for each triplet. A learner uses whichever method suits it."""

    def term(self, index: int, logprobs: Any, entropies: Any) -> Any:
        """That triplet's term, as a scalar tensor, from tensors with a value for each token."""
        ...

    def gradients(self, logprobs: Sequence[Sequence[float]]) -> tuple[float, list[list[float]]]:
        """The whole loss, and its derivative by each token's log-probability, with no tensors.

        A step on `sum(derivative * logprob)` is then a step on the loss.
        """
        ...


class Weights(Protocol):
    """What a sampler loads. Every learner is one."""

    def version(self) -> int:
        """0 at the start. Each step adds one, and so does each undo or rescale."""
        ...

    async def write_weights(self, folder: Path) -> None:
        """Write a PEFT adapter, or a whole Hugging Face model, into this empty folder."""
        ...


class Learner(Weights, Protocol):
    """Building one checks its settings, and loads nothing.

    A subclass may leave out the last five methods. What needs one is then refused by name.
    """

    rescales: bool = False
    """Whether it has `rescale`, and every step can afford to be `undoable`, as an adapter's can."""

    only_temperature: float | None = None
    """If it cannot score a reply at any temperature, the one that it can."""

    async def start(self) -> None: ...

    async def close(self) -> None: ...

    async def logprobs(
        self, triplets: Sequence[Triplet], *, reference: bool = False
    ) -> list[list[float]]:
        """Score each response at its own temperature, under the weights or the reference."""
        ...

    async def step(
        self,
        triplets: Sequence[Triplet],
        loss: Loss,
        *,
        rate_factor: float = 1.0,
        undoable: bool = False,
    ) -> dict[str, float]:
        """One optimizer step, at the learning rate times `rate_factor`.

        Returns metrics, `loss` among them. With `undoable`, it first copies what `undo` needs.
        """
        ...

    async def save(self, folder: Path) -> None:
        """Write the weights, the optimizer's state and the version. The folder is a model too."""
        ...

    async def load(self, folder: Path) -> None:
        """Go on from what `save` wrote."""
        ...

    async def undo(self) -> None:
        """Put back the weights and the optimizer's state from before the last, undoable step."""
        raise _lacking(self, "undo", "taking a step back")

    async def rescale(self, factor: float) -> None:
        """Make the last, undoable step `factor` times as long, with no new gradient."""
        raise _lacking(self, "rescale", "changing a step's length")

    async def keep_reference(self) -> None:
        """Keep a copy of the weights as they are now, for `logprobs(reference=True)`."""
        raise _lacking(self, "keep_reference", "DPO or kl_coef")

    async def hidden_states(self, triplets: Sequence[Triplet]) -> list[Any]:
        """For each response, the last hidden state before each token, as a tensor on the CPU."""
        raise _lacking(self, "hidden_states", "PPO")

    async def export(self, folder: Path, dtype: str | None, *, adapter: bool) -> None:
        """Write the spec's model into this empty folder, to stand alone. Needs no `start`.

        `dtype` is a torch dtype's name. With `adapter`, write LoRA's weights and merge nothing.
        """
        raise _lacking(self, "export", "`agl export`")


def _lacking(learner: object, method: str, purpose: str) -> UsageError:
    return UsageError(
        f"{purpose} needs a learner with the method `{method}`, which {type(learner).__name__} "
        "lacks: use engine=torch"
    )
