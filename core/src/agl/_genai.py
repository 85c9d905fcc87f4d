"""The adapter for any framework that follows OpenTelemetry's conventions for generative AI."""

from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import ReadableSpan

_OPERATIONS = {
    "invoke_agent": ("agent", "gen_ai.agent.name"),
    "execute_tool": ("tool", "gen_ai.tool.name"),
}


class GenAIAdapter:
    """Reads `invoke_agent` and `execute_tool` spans as agents and tools.

    A subclass names its tracers in `scopes`, and has `install` switch them on if need be. The
    other spans of those tracers are left out: the gateway records the model calls.
    """

    scopes: ClassVar[tuple[str, ...]] = ()
    """How the names that the framework gives to `get_tracer` begin."""

    def install(self) -> None:
        pass

    def uninstall(self) -> None:
        pass

    def current_span(self) -> None:
        """The core follows OpenTelemetry's own context."""


def role_of(span: "ReadableSpan") -> tuple[str, str] | None:
    """The kind and the name. Some frameworks set attributes only after the span has started."""
    attributes = span.attributes or {}
    operation, _, subject = span.name.partition(" ")
    if found := _OPERATIONS.get(str(attributes.get("gen_ai.operation.name", operation))):
        kind, name_key = found
        return kind, str(attributes.get(name_key) or subject or kind)
    return None
