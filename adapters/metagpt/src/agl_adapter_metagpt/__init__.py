"""Traces MetaGPT: each role goes by its name, or else by its profile."""

from agl.plugin import hookimpl


@hookimpl
def agl_adapters() -> dict[str, str]:
    return {"metagpt": "agl_adapter_metagpt._adapter:MetaGPTAdapter"}
