"""The algorithm's settings. Where GRPO has the same one, it means the same."""

from typing import Any, Literal

from pydantic import Field

from agl.plugin import GroupOptions


class VerlOptions(GroupOptions):
    method: Literal["grpo", "ppo"] = Field(default="grpo", frozen=True)
    epochs: int | None = Field(default=None, ge=1)
    save_every: int = Field(default=20, ge=1)
    learning_rate: float = Field(default=1e-6, gt=0)
    kl_coef: float = Field(default=0.0, ge=0)
    updates_per_step: int = Field(default=1, ge=1)
    overlap: int = Field(default=0, ge=0)
    max_staleness: int = Field(default=8, ge=1)
    max_logprob_gap: float = Field(default=0.1, gt=0)
    max_prompt_tokens: int = Field(default=4096, ge=1)
    max_response_tokens: int = Field(default=2048, ge=1)
    verl: dict[str, Any] = Field(default={})
    """Any of verl's own settings, nested or by dotted key."""
