"""Semantic Kernel's own OpenTelemetry spans say which agent or function is at work."""

from semantic_kernel.utils.telemetry.agent_diagnostics.decorators import MODEL_DIAGNOSTICS_SETTINGS

from agl.plugin import GenAIAdapter


class SemanticKernelAdapter(GenAIAdapter):
    scopes = ("semantic_kernel", "agent_runtime")
    conformance = "agl_adapter_semantic_kernel._samples"

    def install(self) -> None:
        # Its environment variable is read once, at import, which has happened by now.
        self._was_on = MODEL_DIAGNOSTICS_SETTINGS.enable_otel_diagnostics
        MODEL_DIAGNOSTICS_SETTINGS.enable_otel_diagnostics = True

    def uninstall(self) -> None:
        MODEL_DIAGNOSTICS_SETTINGS.enable_otel_diagnostics = self._was_on
