"""Traces Semantic Kernel: each agent goes by its name, and each kernel function is a tool."""

from agl.plugin import hookimpl


@hookimpl
def agl_adapters() -> dict[str, str]:
    return {"semantic-kernel": "agl_adapter_semantic_kernel._adapter:SemanticKernelAdapter"}
