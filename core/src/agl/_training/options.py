"""The core's settings."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import (
    Field,
    field_validator,
    model_validator,
)

from agl._contracts.options import ScoreOptions
from agl._contracts.reward import RewardPart
from agl._gateway.options import CallOptions
from agl._runner.options import RunnerOptions
from agl._training.dataset_images import DatasetOptions


def chosen_engine(settings: Mapping[str, Any]) -> str:
    return settings.get("engine") or ("endpoint" if settings.get("endpoint") else "torch")


class CoreOptions(DatasetOptions, RunnerOptions, ScoreOptions, CallOptions):
    model: str = Field(
        min_length=1,
        frozen=True,
        description="A hub name, a model or LoRA adapter folder, or a run folder. `RUN@best`, "
        "`RUN@last` and `RUN@12` name a checkpoint.",
    )
    algorithm: str = Field(
        default="grpo",
        frozen=True,
        description="How to learn: a plugin's name, or `file.py:Class`.",
    )
    engine: str | None = Field(
        default=None,
        description="What runs the model: `torch`, `vllm`, `litellm`, or `scripted`, which needs "
        "none. By default `torch`, or `endpoint` if there is one.",
    )
    endpoint: str | None = Field(
        default=None, description="An OpenAI-compatible server that has the model."
    )
    store: str | None = Field(
        default=None,
        frozen=True,
        description="The URL of the store for rollouts. By default, SQLite in the run folder.",
    )
    run: str | None = Field(
        default=None, description="The run folder. Training again in it resumes."
    )
    device: str = Field(default="auto", description="The hardware to use.")
    seed: int = Field(
        default=0,
        ge=0,
        lt=2**63,
        frozen=True,
        description="Seeds the order of the data, the LoRA weights and sampling.",
    )
    steps: int | None = Field(
        default=None,
        ge=1,
        description="Training steps. By default 100, or as many as fit in `minutes`.",
    )
    minutes: float | None = Field(
        default=None,
        gt=0,
        description="Plan the steps and validations to end within this time, resumes included.",
    )
    keep_checkpoints: int = Field(
        default=1,
        ge=1,
        description="How many of the latest checkpoints to keep. The best one is kept as well.",
    )
    agent_match: str | None = Field(
        default=None,
        description="Train only the calls of agents whose name matches this regular expression.",
    )
    user_model: str | None = Field(
        default=None,
        description="The model that plays a simulated user. By default the run's base, frozen.",
    )
    user_engine: str | None = Field(default=None, description="The engine that runs that model.")
    user_endpoint: str | None = Field(default=None, description="The server that has that model.")
    timeout: float = Field(
        default=600.0,
        gt=0,
        description="Seconds for one attempt. The time that its model calls take does not count.",
    )
    attempts: int | None = Field(
        default=None,
        ge=1,
        description="Tries at a rollout whose failure the policy cannot have caused. By default 3, "
        "or 8 after a network error or `agl.Retry`.",
    )
    val_temperature: float | None = Field(
        default=0.0,
        ge=0,
        description="For validation and `agl eval`. `null` leaves sampling to the agent.",
    )
    success_reward: float = Field(default=1.0, description="What `agl eval` counts as a success.")
    rewards: list[RewardPart] = Field(
        default=[],
        description="Reward parts whose weighted sum takes the place of the agent's own reward.",
    )
    judge_model: str | None = Field(
        default=None, frozen=True, description="The model that judges. It is never trained."
    )
    judge_engine: str | None = Field(default=None, description="The engine that runs the judge.")
    judge_endpoint: str | None = Field(
        default=None, exclude=True, description="The server that has the judge."
    )
    log_to: list[str] = Field(
        default=[],
        description="Where else metrics go: `tensorboard`, `wandb`, or a plugin's logger.",
    )

    @property
    def engine_name(self) -> str:
        return chosen_engine({"engine": self.engine, "endpoint": self.endpoint})

    @property
    def tries(self) -> tuple[int, int]:
        """In general, and after a failure that may pass."""
        return self.attempts or 3, self.attempts or 8

    @model_validator(mode="after")
    def _has_an_end(self) -> Self:
        if not (self.steps or self.minutes):
            self.steps = 100
        return self

    @model_validator(mode="after")
    def _has_a_whole_judge(self) -> Self:
        if not self.judge and (self.judge_model or self.judge_endpoint or self.judge_engine):
            raise ValueError('the judge must be told what a good answer is: pass --judge "..."')
        if self.judge and not self.judge_model:
            raise ValueError("--judge needs a model to do the judging: pass --judge-model")
        if self.judge and any(part.use != "human" or part.name == "judge" for part in self.rewards):
            raise ValueError(
                "--judge is the whole reward: to add a judge to others, make it a part of "
                "rewards, as {use: judge}"
            )
        return self

    @field_validator("store")
    @classmethod
    def _is_absolute(cls, url: str | None) -> str | None:
        """The run folder records it, to be read from anywhere."""
        path = (url or "").removeprefix("sqlite:///")
        return url if path in (url, "", ":memory:") else f"sqlite:///{Path(path).absolute()}"

    @field_validator("rewards")
    @classmethod
    def _are_distinct(cls, parts: list[RewardPart]) -> list[RewardPart]:
        uses = [part.use for part in parts]
        if len({part.name for part in parts}) < len(parts) or uses.count("human") > 1:
            raise ValueError("give each part its own `name`, and only one to people")
        return parts

    @field_validator("agent_match")
    @classmethod
    def _is_a_pattern(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"not a regular expression ({error})") from None
        return pattern
