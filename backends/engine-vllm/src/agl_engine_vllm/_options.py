"""The engine's settings: the torch learner's, and its own."""

from typing import Any, ClassVar

from pydantic import Field, NonNegativeInt

from agl_engine_torch import LearnerOptions


class VLLMOptions(LearnerOptions):
    removed: ClassVar = {
        "cache_tokens": "vLLM sizes its own cache, by gpu_memory_utilization in vllm_flags",
        "policies": "vLLM serves one adapter here, so use the torch engine for several",
        "quantize": "vLLM would not sample from the 4-bit weights, so use the torch engine",
        "image_processor": "the vllm engine takes only text, so use the torch engine for images",
    }
    # The learner reads these. As class variables, they are not settings.
    policies: ClassVar = []  # pyright: ignore[reportIncompatibleVariableOverride]
    quantize: ClassVar = None  # pyright: ignore[reportIncompatibleVariableOverride]
    image_processor: ClassVar = {}  # pyright: ignore[reportIncompatibleVariableOverride]

    # `exclude` keeps it out of the run's record, as with --endpoint.
    vllm_servers: list[str] = Field(
        default=[], exclude=True, description="URLs of servers to join, beside `endpoint`."
    )
    sampler_devices: list[NonNegativeInt] = Field(
        default=[],
        description="Starts a server on each of these devices, counted among the visible ones. The "
        "learner has device 0, which by default one server shares.",
    )
    vllm_program: str = Field(
        default="vllm", description="The program that starts a server of its own."
    )
    vllm_flags: dict[str, Any] = Field(
        default={},
        description="More flags for that server. Beside the learner it gets 40% of the GPU's "
        "memory. Without `context_length`, it takes the longest context that fits.",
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
