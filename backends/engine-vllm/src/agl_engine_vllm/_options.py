"""The engine's settings: the torch engine's, and its own."""

from typing import Any

from pydantic import Field

from agl.plugin import load_plugin

TorchEngine: Any = load_plugin("engine", "torch")


class VLLMOptions(TorchEngine.Options):
    vllm_servers: list[str] = Field(default=[], exclude=True)  # as with --endpoint, not recorded
    vllm_program: str = "vllm"
    vllm_flags: dict[str, Any] = Field(default={})
    vllm_env: dict[str, str] = Field(default={}, exclude=True)
    vllm_start_seconds: float = Field(default=900.0, gt=0)
    adapter_folder: str | None = None
    endpoint_retries: int = Field(default=3, ge=0)
