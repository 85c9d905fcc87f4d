"""Switches the Agents SDK's tracing on, if the SDK is there."""

from importlib import metadata

from agl.plugin import OpenSpan

# Not by its import name: `agents` is often a module of the user's own.
_HAS_SDK = any(metadata.distributions(name="openai-agents"))
_KITS = ("client", "agents") if _HAS_SDK else ("client",)


class OpenAIAdapter:
    conformance = tuple(f"agl_adapter_openai._{kit}_samples" for kit in _KITS)

    def __init__(self) -> None:
        self._tracer = None

    def install(self) -> None:
        if _HAS_SDK:
            from agl_adapter_openai._tracer import Tracer

            self._tracer = Tracer()

    def uninstall(self) -> None:
        if self._tracer:
            self._tracer.close()

    def current_span(self) -> OpenSpan | None:
        return self._tracer and self._tracer.current_span()
