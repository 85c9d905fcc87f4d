"""What the sampler and a decoder hand each other."""

from collections.abc import Collection
from dataclasses import dataclass, field

from torch import Tensor


@dataclass(eq=False)
class Cursor:
    """A sequence, and the cache's slots of as much as the decoder has read."""

    tokens: list[int]
    slots: list[int] = field(default_factory=list)

    @property
    def unread(self) -> int:
        return len(self.tokens) - len(self.slots)


@dataclass(frozen=True)
class Step:
    logits: Tensor
    rows: dict[Cursor, int]
    """The row of each cursor that is ready for a token. Equal sequences share one."""
    served: Collection[Cursor]
    """Those that the pass worked on. The others were waiting."""
