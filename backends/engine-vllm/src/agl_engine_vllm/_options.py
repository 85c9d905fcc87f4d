"""The engine's settings: the torch learner's, and its own."""

from typing import Any

from pydantic import Field

from agl_engine_torch import LearnerOptions


class VLLMOptions(LearnerOptions):
    # `exclude` keeps it out of the run's record, as with --endpoint.
    vllm_servers: list[str] = Field(
        default=[], exclude=True, description="URLs of servers to join, beside `endpoint`."
    )
    vllm_program: str = Field(
        default="vllm", description="The program that starts a server of its own."
    )
    vllm_flags: dict[str, Any] = Field(
        default={},
        description="More flags for that server. In training it gets 40% of the GPU's memory, and"
        " without `context_length` the longest context that fits.",
    )
    vllm_env: dict[str, str] = Field(
        default={}, exclude=True, description="More environment variables for that server."
    )
    vllm_start_seconds: float = Field(
        default=900.0, gt=0, description="How long that server may take to start."
    )
    adapter_folder: str | None = Field(
        default=None,
        description="Where servers read each adapter from. The default is a temporary folder.",
    )
    endpoint_retries: int = Field(default=3, ge=0, description="Retries of each call to a server.")
