"""Announces the adapter. AGL imports this in every process, so it imports no framework."""

from agl.plugin import hookimpl


@hookimpl
def agl_adapters() -> dict[str, str]:
    return {"pydantic-ai": "agl_adapter_pydantic_ai._adapter:PydanticAIAdapter"}
