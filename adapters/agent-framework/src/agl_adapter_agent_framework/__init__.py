"""Traces Microsoft Agent Framework: each agent goes by its name."""

from agl.plugin import hookimpl


@hookimpl
def agl_adapters() -> dict[str, str]:
    return {"agent-framework": "agl_adapter_agent_framework._adapter:AgentFrameworkAdapter"}
