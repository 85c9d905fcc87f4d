"""Traces the OpenAI Agents SDK, where it is installed. The core routes the plain client."""

from agl.plugin import hookimpl


@hookimpl
def agl_adapters() -> dict[str, str]:
    return {"openai": "agl_adapter_openai._adapter:OpenAIAdapter"}
