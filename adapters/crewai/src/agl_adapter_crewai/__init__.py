"""Traces CrewAI: an agent goes by its role, and a flow's step by its method's name."""

from agl.plugin import hookimpl


@hookimpl
def agl_adapters() -> dict[str, str]:
    return {"crewai": "agl_adapter_crewai._adapter:CrewAIAdapter"}
