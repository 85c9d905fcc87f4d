"""Pydantic AI follows OpenTelemetry's GenAI conventions, so this only switches its spans on."""

from pydantic_ai import Agent, InstrumentationSettings

from agl.plugin import GenAIAdapter


class PydanticAIAdapter(GenAIAdapter):
    scopes = ("pydantic-ai",)
    conformance = "agl_adapter_pydantic_ai._samples"

    def install(self) -> None:
        self._before = Agent._instrument_default  # `instrument_all` has no getter
        # The gateway stores the messages already.
        Agent.instrument_all(self._before or InstrumentationSettings(include_content=False))

    def uninstall(self) -> None:
        Agent.instrument_all(self._before)
