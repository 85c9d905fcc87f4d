"""The engine's settings."""

import re
from typing import Literal

from pydantic import Field, field_validator

from agl.plugin import Options


class TorchOptions(Options):
    lora: bool = Field(default=True, frozen=True)
    lora_rank: int = Field(default=16, ge=1, frozen=True)
    lora_alpha: int = Field(default=32, ge=1, frozen=True)
    policies: list[str] = Field(default=[], frozen=True)
    quantize: Literal["4bit"] | None = Field(default=None, frozen=True)
    learning_rate: float | None = Field(default=None, gt=0)
    weight_decay: float = Field(default=0.0, ge=0)
    max_grad_norm: float = Field(default=1.0, gt=0)
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    micro_batch_tokens: int | None = Field(default=None, ge=1)
    gradient_checkpointing: bool | None = None
    context_length: int | None = Field(default=None, ge=2)
    cache_tokens: int | None = Field(default=None, ge=1)
    compile: bool | None = None

    @field_validator("policies")
    @classmethod
    def _are_patterns(cls, patterns: list[str]) -> list[str]:
        if "" in patterns or len(set(patterns)) < len(patterns):
            raise ValueError("name each agent once")
        for pattern in patterns:
            try:
                re.compile(pattern)
            except re.error as error:
                raise ValueError(f"{pattern} is not a regular expression ({error})") from None
        return patterns

    @property
    def rate(self) -> float:
        return self.learning_rate or (1e-4 if self.lora else 1e-6)
