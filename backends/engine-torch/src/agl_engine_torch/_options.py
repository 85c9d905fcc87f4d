"""The engine's settings."""

from typing import Literal

from pydantic import Field

from agl.plugin import Options


class TorchOptions(Options):
    lora: bool = Field(default=True, frozen=True)
    lora_rank: int = Field(default=16, ge=1, frozen=True)
    lora_alpha: int = Field(default=32, ge=1, frozen=True)
    learning_rate: float | None = Field(default=None, gt=0)
    weight_decay: float = Field(default=0.0, ge=0)
    max_grad_norm: float = Field(default=1.0, gt=0)
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    micro_batch_tokens: int = Field(default=512, ge=1)
    gradient_checkpointing: bool | None = None
    context_length: int | None = Field(default=None, ge=2)
    cache_tokens: int = Field(default=8192, ge=1)

    @property
    def rate(self) -> float:
        return self.learning_rate or (1e-4 if self.lora else 1e-6)
