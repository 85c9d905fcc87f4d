"""The learner's settings, and the engine's, which add the sampler's."""

import re
from typing import Any, Literal

from pydantic import Field, field_validator

from agl.plugin import Options


class LearnerOptions(Options):
    lora: bool = Field(
        default=True,
        frozen=True,
        description="Train a LoRA adapter. False trains all weights; raise `save_every` then.",
    )
    lora_rank: int = Field(
        default=16,
        ge=1,
        frozen=True,
        description="The adapter's rank, on every linear layer but the output.",
    )
    lora_alpha: int = Field(
        default=32,
        ge=1,
        frozen=True,
        description="The adapter's output is scaled by this over `lora_rank`.",
    )
    policies: list[str] = Field(
        default=[],
        frozen=True,
        description="Regular expressions for agents' names. Each gets an adapter of its own.",
    )
    quantize: Literal["4bit"] | None = Field(
        default=None,
        frozen=True,
        description="`4bit` keeps the frozen weights in NF4 (QLoRA). It needs bitsandbytes.",
    )
    learning_rate: float | None = Field(
        default=None,
        gt=0,
        description="AdamW's, at its peak. If it is not set, it starts at 1e-4, or at 1e-6 without "
        "LoRA, and GRPO and PPO steer it.",
    )
    weight_decay: float = Field(default=0.0, ge=0, description="AdamW's weight decay.")
    max_grad_norm: float = Field(
        default=1.0, gt=0, description="The gradient is clipped to this norm."
    )
    precision: Literal["auto", "float32", "bfloat16"] = Field(
        default="auto",
        description="`float32` or `bfloat16`. On a CPU, `auto` is bfloat16 only with Intel AMX. "
        "Trained weights stay float32.",
    )
    micro_batch_tokens: int | None = Field(
        default=None,
        ge=1,
        description="Distinct tokens in one training pass. The default is what free memory "
        "allows, up to 512 on a CPU and 16,384 elsewhere.",
    )
    gradient_checkpointing: bool | None = Field(
        default=None,
        description="True or false forces it. By default, as many layers are recomputed as keep a"
        " pass within free memory, or within `micro_batch_tokens` if that is set.",
    )
    context_length: int | None = Field(
        default=None, ge=2, description="A lower limit than the model's own."
    )
    image_processor: dict[str, Any] = Field(
        default={},
        frozen=True,
        description="Settings for the model's own image processor, such as "
        "`do_image_splitting` or `max_pixels`. Checkpoints keep them.",
    )
    compile: bool | None = Field(
        default=None,
        description="Compiled kernels and CUDA graphs, which by default are used where they work."
        " False uses plain torch.",
    )

    @field_validator("policies", check_fields=False)  # a subclass may drop the setting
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


class TorchOptions(LearnerOptions):
    cache_tokens: int | None = Field(
        default=None,
        ge=1,
        description="The most in the sampler's prefix cache, which grows to fit one longer call. "
        "The default is what free memory allows.",
    )
