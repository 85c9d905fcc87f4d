"""The algorithms' settings."""

from typing import Literal, Self

from pydantic import Field, model_validator

from agl.plugin import GroupOptions


class LoopOptions(GroupOptions):
    patience: int | None = Field(default=None, ge=1)
    overlap: int = Field(default=0, ge=0)
    max_staleness: int = Field(default=8, ge=1)
    kl_probe: int = Field(default=4, ge=0)

    @model_validator(mode="after")
    def _can_keep_up(self) -> Self:
        if self.overlap > self.max_staleness:
            raise ValueError("overlap is above max_staleness, so most rollouts would be dropped")
        return self


class PolicyOptions(LoopOptions):
    clip: float = Field(default=0.2, gt=0, lt=1)
    clip_high: float | None = Field(default=None, gt=0)
    kl_coef: float = Field(default=0.0, ge=0)
    entropy_coef: float = Field(default=0.0, ge=0)
    loss_average: Literal["token", "rollout", "constant"] = "token"
    loss_constant: int = Field(default=512, ge=1)
    updates_per_step: int = Field(default=1, ge=1)
    max_logprob_gap: float = Field(default=0.1, gt=0)
    importance_cap: float = Field(default=2.0, ge=1)


class GRPOOptions(PolicyOptions):
    group_size: int = Field(default=8, ge=2)
    scale_advantages: bool = True
    credit: str = Field(default="equal", pattern=r"^(equal|discounted|mixed|.+:\w+)$")
    gamma: float = Field(default=0.9, ge=0, le=1)
    outcome_weight: float = Field(default=0.5, ge=0, le=1)
    reward_smoothing: float = Field(default=0.0, ge=0, lt=1)


class PPOOptions(PolicyOptions):
    gamma: float = Field(default=1.0, ge=0, le=1)
    gae_lambda: float = Field(default=0.95, ge=0, le=1)
    value_clip: float | None = Field(default=None, gt=0)
    value_learning_rate: float = Field(default=1e-3, gt=0)
    value_epochs: int = Field(default=16, ge=1)


class DPOOptions(LoopOptions):
    group_size: int = Field(default=8, ge=2)
    beta: float = Field(default=0.1, gt=0)
    min_margin: float = Field(default=0.0, ge=0)


class SFTOptions(LoopOptions):
    teacher: str | None = Field(default=None, frozen=True)
    chats: bool = Field(default=False, frozen=True)
    min_reward: float | None = None

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.teacher and self.chats:
            raise ValueError("set teacher or chats, and not both")
        return self
