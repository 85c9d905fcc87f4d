"""Agent Framework's own OpenTelemetry spans say which agent or tool is at work."""

from agent_framework import observability

from agl.plugin import GenAIAdapter


class AgentFrameworkAdapter(GenAIAdapter):
    scopes = ("agent_framework",)
    conformance = "agl_adapter_agent_framework._samples"

    def install(self) -> None:
        self._was_on = observability.OBSERVABILITY_SETTINGS.enable_instrumentation
        if not self._was_on:
            observability.enable_instrumentation(force=True)

    def uninstall(self) -> None:
        if not self._was_on:
            observability.disable_instrumentation()
