"""The settings of runners."""

from typing import Self

from pydantic import (
    Field,
    model_validator,
)

from agl._contracts.options import Options


class RunnerOptions(Options):
    executor: str | None = Field(
        default=None,
        description="Where runners run: `local`, `ray`, or `inline` in the trainer's process. By "
        "default `local`, or `inline` for a function object.",
    )
    python: str | None = Field(
        default=None,
        description="The interpreter of the agent's environment, if it is not this one.",
    )
    adapters: list[str] | None = Field(
        default=None, description="The adapters to load. By default, all that are installed."
    )
    policy_models: list[str] | None = Field(
        default=None,
        description="Where AGL cannot tell the policy's client from a judge's, the policy is the "
        "one that asks for one of these model names. Without it, the run stops and asks.",
    )
    workspace: str | None = Field(
        default=None,
        description="Where each rollout of a `--command` gets a fresh folder and `HOME`: "
        "`sandbox`, or `folder` for no sandbox. By default `sandbox`, if the reward takes a "
        "`workspace`.",
    )
    workspace_reads: list[str] = Field(
        default=[], description="Further files and folders that a sandboxed command may read."
    )
    workspace_memory_mb: int = Field(
        default=1024,
        ge=32,
        description="The memory of each workspace. As many run at once as fit in half the free "
        "memory.",
    )
    runners: int = Field(default=1, ge=0, description="The fewest runner processes.")
    max_runners: int | None = Field(
        default=None, ge=1, description="Add runners up to this many while rollouts wait."
    )
    concurrency: int = Field(default=64, ge=1, description="Rollouts at once in each runner.")
    lease: float = Field(
        default=30.0,
        ge=1,
        description="Seconds of a runner's silence before its rollouts run again.",
    )
    queue: str | None = Field(
        default=None,
        pattern=r"^[\w.-]{1,100}$",
        description="Pairs a run with its runners on a server. Without it, they meet on `default`.",
    )

    @property
    def bounds(self) -> tuple[int, int]:
        return self.runners, self.max_runners or self.runners

    @model_validator(mode="after")
    def _is_ordered(self) -> Self:
        if self.runners > self.bounds[1]:
            raise ValueError("max_runners is below runners, which is the fewest to keep")
        return self
