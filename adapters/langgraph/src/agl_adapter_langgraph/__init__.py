"""Traces LangGraph and LangChain: a node, a named agent or a named chain goes by its name."""

from agl.plugin import hookimpl


@hookimpl
def agl_adapters() -> dict[str, str]:
    return {"langgraph": "agl_adapter_langgraph._adapter:LangGraphAdapter"}
