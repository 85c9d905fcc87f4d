"""Traces AutoGen's AgentChat: each agent goes by its name, alone or in a team."""

from agl.plugin import hookimpl


@hookimpl
def agl_adapters() -> dict[str, str]:
    return {"autogen": "agl_adapter_autogen._adapter:AutoGenAdapter"}
