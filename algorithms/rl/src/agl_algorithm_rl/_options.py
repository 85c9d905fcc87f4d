"""The algorithms' settings."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, TypeAdapter, model_validator

from agl.plugin import GroupOptions


class LoopOptions(GroupOptions):
    temperature: float = Field(
        default=0.8,
        gt=0,
        description="Of the training rollouts. If it is not set, it starts here, and is steered "
        "between 0.7 and 1.2 by how varied the replies are.",
    )
    patience: int | None = Field(
        default=None, ge=1, description="Stop after this many validations without a gain."
    )
    overlap: int = Field(
        default=0,
        ge=0,
        description="How many steps' rollouts to run ahead, while the model trains.",
    )
    max_staleness: int = Field(
        default=8,
        ge=1,
        description="With `overlap`, a group that takes more steps than this is dropped.",
    )
    kl_probe: int = Field(
        default=12,
        ge=0,
        description="Calls that are scored again after each step, for the metric `step_kl`. 0 "
        "saves that pass, and leaves the learning rate unsteered.",
    )
    warmup_steps: int | None = Field(
        default=None,
        ge=0,
        description="Steps over which the learning rate rises to its peak. By default a tenth of "
        "them, up to 10, or none if steps that go too far are undone.",
    )
    lr_schedule: Literal["constant", "linear", "cosine"] = Field(
        default="constant",
        description="After the warm-up the learning rate stays `constant`, or falls to zero by the "
        "end of the run: `linear` or `cosine`.",
    )
    neighbours: int = Field(
        default=1,
        ge=1,
        frozen=True,
        description="Draw this many tasks at a time from nearby rows of the data. A context that "
        "they share is then computed once.",
    )
    reference: str | None = Field(
        default=None,
        min_length=1,
        frozen=True,
        description="A column, or `file.py:function`, that gives a training task's right reply. "
        "The run begins by imitating these.",
    )
    reference_steps: int | None = Field(
        default=None,
        ge=0,
        description="How many of the `steps` imitate the reference. By default a third, or with "
        "SFT all.",
    )
    reference_tasks: int = Field(
        default=16, ge=1, description="Tasks in each step that imitates the reference."
    )
    reference_rate: float = Field(
        default=3.0,
        gt=0,
        description="Those steps multiply the learning rate by this.",
    )

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        if self.reference_steps and not self.reference:
            raise ValueError("reference_steps needs the setting reference")
        if self.overlap > self.max_staleness:
            raise ValueError("overlap is above max_staleness, so most rollouts would be dropped")
        return self


class RefillOptions(LoopOptions):
    """For the methods that learn nothing from a group whose rewards are equal."""

    group_size: int = Field(default=8, ge=2, description="Rollouts of each task.")
    refill: int = Field(
        default=4,
        ge=1,
        description="A group of equal rewards is replaced with another task's, until the step has "
        "tried this many times `tasks_per_step`. 1 replaces none.",
    )
    probe_size: int | None = Field(
        default=None,
        ge=2,
        description="A group ends after this many rollouts if their rewards are equal. By default "
        "a quarter of the group, and at least 4, if a step can try twice its tasks.",
    )
    choose_tasks: bool = Field(
        default=True,
        description="Often skip a task if it, or tasks with the same words, gave equal rewards "
        "before.",
    )


class PolicyOptions(LoopOptions):
    removed: ClassVar = {"loss_constant": "leave it out, since Adam's steps do not depend on it"}

    clip: float = Field(
        default=0.2,
        gt=0,
        lt=1,
        description="How far a token's probability may move in one step, as a ratio to the "
        "sampler's.",
    )
    clip_high: float | None = Field(
        default=None, gt=0, description="The same, upwards. By default it equals `clip`."
    )
    kl_coef: float = Field(
        default=0.0,
        ge=0,
        description="The weight of the KL term (k3), against the weights that the run started "
        "from.",
    )
    entropy_coef: float = Field(default=0.0, ge=0, description="The weight of the entropy bonus.")
    loss_average: Literal["token", "rollout", "constant"] = Field(
        default="token",
        description="Average the loss over each `token`, over each `rollout`, or by a `constant` "
        "length of 512.",
    )
    updates_per_step: int = Field(
        default=1, ge=1, description="Splits a step's rollouts among this many gradient updates."
    )
    target_kl: float | None = Field(
        default=None,
        gt=0,
        description="The learning rate is steered so that a step moves the policy by this many "
        "nats a token. By default it suits the replies' length, and `learning_rate` turns it off.",
    )
    max_logprob_gap: float = Field(
        default=0.1,
        gt=0,
        description="Stop if the trainer and the sampler differ by more nats a token than this, on "
        "average.",
    )
    importance_cap: float = Field(
        default=2.0, ge=1, description="The most that a token from older weights is weighted by."
    )

    @model_validator(mode="after")
    def _can_steer(self) -> Self:
        if self.target_kl and (self.updates_per_step > 1 or not self.kl_probe):
            raise ValueError("target_kl needs a kl_probe above 0, and updates_per_step=1")
        return self

    @property
    def clips(self) -> tuple[float, float]:
        return self.clip, self.clip_high or self.clip


class AdvantageOptions(RefillOptions):
    advantages: str | None = Field(
        default=None,
        pattern=r"^(grpo|dr_grpo|rloo|maxrl|.+:\w+)$",
        description="From a group's returns to its advantages: `grpo` (the default), "
        "`dr_grpo`, `rloo`, `maxrl` or `file.py:function`.",
    )
    credit: str = Field(
        default="equal",
        pattern=r"^(equal|discounted|mixed|.+:\w+)$",
        description="How a rollout's calls share its advantage: `equal`, `discounted`, `mixed` or "
        "`file.py:function`.",
    )
    gamma: float = Field(
        default=0.9, ge=0, le=1, description="The discount for each call, with `credit=discounted`."
    )
    outcome_weight: float = Field(
        default=0.5, ge=0, le=1, description="The outcome's share, with `credit=mixed`."
    )
    length_cost: float = Field(
        default=0.0,
        ge=0,
        lt=1,
        description="What a group's longest rollout loses, as a share of a success. It is scaled "
        "by the group's pass rate.",
    )
    reward_smoothing: float = Field(
        default=0.0,
        ge=0,
        lt=1,
        description="The share of its step reward that each call hands back to the call before it.",
    )


class GRPOOptions(AdvantageOptions, PolicyOptions):
    removed: ClassVar = PolicyOptions.removed | {
        "scale_advantages": "for false, set advantages=dr_grpo"
    }

    loss: str | None = Field(
        default=None,
        pattern=r"^(clipped|gspo|cispo|.+:\w+)$",
        description="From (logprobs, old_logprobs, advantages) to each token's loss: `clipped` "
        "(the default), `gspo`, `cispo` or `file.py:function`.",
    )
    teacher: str | None = Field(
        default=None,
        frozen=True,
        description="A model with the same tokenizer, which scores each sampled token.",
    )
    teacher_share: float = Field(
        default=0.5,
        gt=0,
        le=1,
        description="The teacher's share of a token's advantage. At 1 the reward has none.",
    )
    teacher_engine: str = Field(default="torch", description="What runs the teacher.")

    @classmethod
    def migrated(cls, stored: dict[str, Any]) -> dict[str, Any]:
        is_off = not TypeAdapter(bool).validate_python(stored.get("scale_advantages", True))
        if is_off and stored.get("advantages") in (None, "grpo"):
            stored = stored | {"advantages": "dr_grpo"}
        return super().migrated(stored)


class PPOOptions(PolicyOptions):
    removed: ClassVar = PolicyOptions.removed | {"value_epochs": "set value_learning_rate instead"}

    gamma: float = Field(default=1.0, ge=0, le=1, description="The discount for each token.")
    gae_lambda: float = Field(default=0.95, ge=0, le=1, description="GAE's lambda, for each token.")
    value_clip: float | None = Field(
        default=None, gt=0, description="How far a value may move in one step."
    )
    value_learning_rate: float = Field(default=1e-3, gt=0, description="Of the value head.")


class DPOOptions(RefillOptions):
    beta: float = Field(
        default=0.1, gt=0, description="DPO's temperature: a higher one stays closer to the start."
    )
    min_margin: float = Field(
        default=0.0, ge=0, description="The returns of a pair must differ by more than this."
    )


class SFTOptions(LoopOptions):
    teacher: str | None = Field(
        default=None, frozen=True, description="A run folder whose good rollouts to imitate."
    )
    chats: bool = Field(
        default=False, frozen=True, description="True if the training rows are chats to imitate."
    )
    min_reward: float | None = Field(
        default=None,
        description="The least reward to imitate. For a teacher it defaults to the teacher's mean.",
    )

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.teacher and self.chats:
            raise ValueError("set teacher or chats, and not both")
        if self.reference and (self.teacher or self.chats):
            raise ValueError("SFT imitates one source: with reference, leave out teacher and chats")
        return self
