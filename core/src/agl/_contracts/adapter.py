"""An adapter traces one agent framework."""

from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable


@runtime_checkable
class OpenSpan(Protocol):
    """A span that has started. `start_span` makes one."""

    def end(
        self, attributes: Mapping[str, Any] | None = None, error: BaseException | str | None = None
    ) -> None:
        """Values that are not JSON are stored as their repr. Ending again does nothing."""
        ...


class Adapter(Protocol):
    """Traces one framework. Built with no arguments, once in each runner."""

    def install(self) -> None: ...

    def uninstall(self) -> None: ...

    def current_span(self) -> OpenSpan | None:
        """The innermost span that this adapter has open around the calling code."""
        ...
