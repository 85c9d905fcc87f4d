"""Sampling on vLLM."""

from agl.plugin import hookimpl


@hookimpl
def agl_engines() -> dict[str, str]:
    return {"vllm": "agl_engine_vllm._engine:VLLMEngine"}
