"""The engine's settings."""

from pydantic import Field

from agl.plugin import Options


class TinkerOptions(Options):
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
    any_temperature: bool = Field(
        default=False,
        description="Train on replies that were sampled at a temperature other than 1. Tinker "
        "scores them at 1, which biases the gradient.",
    )
    tinker_outage_seconds: float = Field(
        default=60.0,
        gt=0,
        description="How long a server that has stopped answering is waited for.",
    )
