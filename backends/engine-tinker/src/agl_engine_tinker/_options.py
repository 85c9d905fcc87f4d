"""The engine's settings."""

from typing import Any, ClassVar

from pydantic import Field

from agl.plugin import Options


class TinkerOptions(Options):
    removed: ClassVar = {"any_temperature": "it biased the gradient, so set temperature=1"}

    lora_rank: int = Field(default=16, ge=1, frozen=True, description="The rank of LoRA's weights.")
    learning_rate: float = Field(default=1e-4, gt=0, description="AdamW's step size.")
    weight_decay: float = Field(default=0.0, ge=0, description="AdamW's weight decay.")
    max_grad_norm: float = Field(
        default=1.0, gt=0, description="The server is asked to clip gradients to this norm."
    )
    context_length: int | None = Field(
        default=None,
        ge=2,
        description="The most tokens in a prompt and its reply, if fewer than the model allows.",
    )
    tinker_outage_seconds: float = Field(
        default=60.0,
        gt=0,
        description="How long a server that has stopped answering is waited for.",
    )

    @classmethod
    def migrated(cls, stored: dict[str, Any]) -> dict[str, Any]:
        if stored.get("any_temperature") and "temperature" in stored:
            stored = stored | {"temperature": 1.0}
        return super().migrated(stored)
