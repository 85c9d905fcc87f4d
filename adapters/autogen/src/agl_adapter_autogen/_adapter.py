"""AutoGen's own OpenTelemetry spans say which agent or tool is at work."""

import contextlib

from autogen_agentchat.agents import AssistantAgent

from agl.plugin import GenAIAdapter, exclusive, traced


class AutoGenAdapter(GenAIAdapter):
    scopes = ("autogen",)
    conformance = "agl_adapter_autogen._samples"

    def install(self) -> None:
        self._undo = contextlib.ExitStack()
        # An assistant keeps its conversation from one run to the next.
        self._undo.enter_context(traced(AssistantAgent, "on_messages_stream", "agent", exclusive))

    def uninstall(self) -> None:
        self._undo.close()
