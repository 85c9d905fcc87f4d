"""A device finds and sets up one kind of hardware."""

from typing import Any, ClassVar, Literal, Protocol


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
