"""The adapter for any framework that follows OpenTelemetry's conventions for generative AI."""

from collections.abc import Mapping
from typing import Any, ClassVar

_OPERATIONS = {
    "invoke_agent": ("agent", "gen_ai.agent.name"),
    "execute_tool": ("tool", "gen_ai.tool.name"),
}
_OPENINFERENCE = {"AGENT": ("agent", "agent.name"), "TOOL": ("tool", "tool.name")}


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


def role_of(name: str, attributes: Mapping[str, Any]) -> tuple[str, str] | None:
    """The kind and the name. Some frameworks set attributes only after the span has started."""
    operation, _, subject = name.partition(" ")
    if found := _OPERATIONS.get(str(attributes.get("gen_ai.operation.name", operation))):
        kind, name_key = found
        return kind, str(attributes.get(name_key) or subject or kind)
    if found := _OPENINFERENCE.get(str(attributes.get("openinference.span.kind"))):
        kind, name_key = found
        return kind, str(attributes.get(name_key) or name.removesuffix(".run"))
    return None
