"""Traces LangGraph: each node is an agent, named as in its graph."""

from agl.plugin import hookimpl


@hookimpl
def agl_adapters() -> dict[str, str]:
    return {"langgraph": "agl_adapter_langgraph._adapter:LangGraphAdapter"}
