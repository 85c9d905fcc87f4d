"""What the scheduler and a decoder hand each other."""

from dataclasses import dataclass, field

from torch import Tensor


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    """The prompt, and the reply so far."""
    slots: list[int] = field(default_factory=list)
    """The prefix cache's slot for each token whose keys and values have been computed."""

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - len(self.slots)


@dataclass(frozen=True)
class DecoderOutput:
    logits: Tensor
    rows: dict[Sequence, int]
    """The row of logits for each sequence that is ready for a token. Equal ones share a row."""
