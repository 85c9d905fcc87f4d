"""`--env verifiers:ID`: verifiers runs each episode, and its agents call AGL's gateway."""

import copy
import functools
import os
import random
import secrets
from collections import defaultdict
from collections.abc import Callable
from statistics import fmean
from typing import Any

from pydantic import Field

import agl
from agl.plugin import SIMULATED_USER, EnvironmentArgs, Split
from agl_environment_verifiers._loading import load

_INFINITE_SIZE = 4000
_NOT_THE_POLICY = ("SandboxError", "InterceptionError", "TunnelError")


class _Args(EnvironmentArgs):
    size: int | None = Field(default=None, ge=1)
    val_size: int | None = Field(default=None, ge=1)


class Verifiers:
    conformance = "agl_environment_verifiers._conformance"

    def __init__(self, name: str, args: dict[str, Any]) -> None:
        config = {key: value for key, value in args.items() if key not in _Args.model_fields}
        self._args = _Args.read({key: args[key] for key in args.keys() - config.keys()})
        self._env = load(name, config)
        self._task_class = type(self._env.taskset).task_type()
        for key, field in self._task_class.data_type().model_fields.items():
            if field.exclude:  # a runner would score with the field's default
                raise agl.UsageError(f"verifiers:{name} does not let its tasks' {key!r} be stored")

    def tasks(self, split: Split) -> list[dict[str, Any]]:
        held_out = self._args.val_size or max(min(200, len(self._rows) // 10), 1)
        if split == "train" and held_out >= len(self._rows):
            raise agl.UsageError(
                f"the taskset has {len(self._rows)} tasks, too few to hold {held_out} out"
            )
        return self._rows[:held_out] if split == "val" else self._rows[held_out:]

    @functools.cached_property
    def _rows(self) -> list[dict[str, Any]]:
        """Distinct, and shuffled: a taskset may be in order of difficulty."""
        taskset, rows = self._env.taskset, {}
        if size := self._args.size or (None if taskset.bounded else _INFINITE_SIZE):
            taskset = taskset.take(size)
        for task in taskset:
            content = task.data.model_dump_json(exclude={"idx", "id", "name"})
            rows.setdefault(content, task.data.model_dump(mode="json", exclude_unset=True))
        return random.Random(0).sample(list(rows.values()), len(rows))

    def agent(self, reward: Callable[..., Any] | None) -> Callable[..., Any]:
        if reward:
            raise agl.UsageError("a verifiers environment has its own rewards: leave --reward out")

        async def play(task: dict[str, Any], llm: agl.LLM) -> float:
            data = self._task_class.data_type().model_validate(dict(task))
            # verifiers reads a key from the environment, and hides such names from its programs.
            os.environ[variable := f"AGL_API_KEY_{secrets.token_hex(8)}"] = llm.api_key
            try:
                return _reward_of(await self._episode(data, llm, variable))
            finally:
                del os.environ[variable]

        return play

    async def _episode(self, data: Any, llm: agl.LLM, variable: str) -> Any:
        from verifiers.v1.clients import EvalClientConfig, ModelContext
        from verifiers.v1.configs.agent import agent_config_fields

        def context(role: str, sampling: Any = None) -> Any:
            headers = {"AGL-Agent": role}
            client = EvalClientConfig(base_url=llm.base_url, api_key_var=variable, headers=headers)
            return ModelContext(llm.model, client, **{"sampling": sampling} if sampling else {})

        async def setup(agents: Any) -> None:
            await type(env).setup(env, agents)  # this is where it marks those not to be trained
            for role, config in agent_config_fields(env.config).items():
                if not config.client:
                    agent = getattr(agents, role)
                    name = role if agent.trainable else SIMULATED_USER
                    agent.ctx = context(name, agent.ctx.sampling)

        # Each rollout serves its own: a shared server would keep a client for every key it met.
        env = copy.copy(self._env)
        env.setup = setup
        async with env.serving():
            task = self._task_class(data, env.config.taskset.task)
            return await env.run_episode(task, context(""))


def _reward_of(episode: Any) -> float:
    """The mean over the trained agents. With several, each also gets its own difference from it."""
    if not episode.ok:
        errors = [*episode.errors, *(e for t in episode.traces if not t.ok for e in t.errors)]
        message = "; ".join(f"{error.type}: {error.message}" for error in errors)
        passes = any(
            each.type in _NOT_THE_POLICY
            or (each.type == "ProviderError" and not 400 <= (each.status_code or 0) < 429)
            for each in errors
        )
        raise (agl.Retry if passes else RuntimeError)(message or "the episode failed")
    by_role = defaultdict(list)
    for trace in episode.traces:
        if trace.agent.trainable:
            by_role[trace.agent.name].append(trace.reward)
            agl.emit_object({"agent": trace.agent.name, "metrics": dict(trace.metrics)})
    team = fmean(map(fmean, by_role.values()))
    if len(by_role) > 1:
        for role, rewards in by_role.items():
            agl.emit_reward(fmean(rewards) - team, "less the outcome", agent=role)
    return team
