"""GRPO's settings."""

from typing import Literal

from pydantic import Field

from agl.plugin import Options

LossAverage = Literal["token", "rollout", "constant"]


class GRPOOptions(Options):
    tasks_per_step: int = Field(default=8, ge=1)
    group_size: int = Field(default=8, ge=2)
    temperature: float = Field(default=1.0, gt=0)
    scale_advantages: bool = True
    exhausted_reward: Literal["lowest", "drop"] | float = "lowest"
    failure_reward: Literal["lowest", "drop"] | float = "drop"

    clip: float = Field(default=0.2, gt=0, lt=1)
    clip_high: float | None = Field(default=None, gt=0)
    kl_coef: float = Field(default=0.0, ge=0)
    entropy_coef: float = Field(default=0.0, ge=0)
    loss_average: LossAverage = "token"
    loss_constant: int = Field(default=512, ge=1)
    updates_per_step: int = Field(default=1, ge=1)
    max_logprob_gap: float = Field(default=0.1, gt=0)

    val_every: int = Field(default=20, ge=1)
    save_every: int = Field(default=1, ge=1)
    patience: int | None = Field(default=None, ge=1)
    max_idle_steps: int = Field(default=10, ge=1)
