"""The algorithm's settings. Where GRPO has the same one, it means the same."""

from typing import Any, ClassVar, Literal

from pydantic import Field

from agl_algorithm_rl import AdvantageOptions


class VerlOptions(AdvantageOptions):
    # Not settings here: verl's own scheduler sets the learning rate.
    warmup_steps: ClassVar = 0  # pyright: ignore[reportIncompatibleVariableOverride]
    lr_schedule: ClassVar = "constant"  # pyright: ignore[reportIncompatibleVariableOverride]
    reference_rate: ClassVar = 1.0  # pyright: ignore[reportIncompatibleVariableOverride]

    group_size: int = Field(default=8, ge=1, description="Rollouts of each task.")
    temperature: float = Field(default=1.0, gt=0, description="Of the training rollouts.")
    method: Literal["grpo", "ppo"] = Field(
        default="grpo", frozen=True, description="`grpo` or `ppo`."
    )
    epochs: int | None = Field(
        default=None, ge=1, description="Passes over the training tasks, in place of `steps`."
    )
    save_every: int = Field(
        default=20, ge=1, description="Steps between checkpoints. Each validation saves too."
    )
    learning_rate: float = Field(default=1e-6, gt=0, description="The actor's learning rate.")
    kl_coef: float = Field(
        default=0.0,
        ge=0,
        description="The weight of the KL term against the weights that the run started from.",
    )
    updates_per_step: int = Field(
        default=1, ge=1, description="Splits a step's rollouts among this many gradient steps."
    )
    max_logprob_gap: float = Field(
        default=0.1,
        gt=0,
        description="Stop if the trainer and the sampler differ by more nats a token, on average.",
    )
    max_prompt_tokens: int = Field(default=4096, ge=1, description="The most in one call's prompt.")
    max_response_tokens: int = Field(default=2048, ge=1, description="The most in one reply.")
    verl: dict[str, Any] = Field(
        default={},
        description="verl's own settings, nested or as `verl.trainer.nnodes`. A `+` before a key "
        "adds a new one.",
    )
