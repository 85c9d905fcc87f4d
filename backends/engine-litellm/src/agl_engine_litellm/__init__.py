"""Hosted models, through LiteLLM."""

from agl.plugin import hookimpl


@hookimpl
def agl_engines() -> dict[str, str]:
    return {"litellm": "agl_engine_litellm._engine:LiteLLMEngine"}
