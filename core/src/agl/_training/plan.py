"""Checked settings, the plugins that they choose, and the user's program."""

import dataclasses
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from pydantic import Field

from agl._contracts import registry
from agl._contracts.algorithm import Algorithm
from agl._contracts.capabilities import BringsEngine
from agl._contracts.engine import Engine, EngineSpec
from agl._contracts.errors import UsageError
from agl._contracts.executor import RunnerSpec
from agl._contracts.logger import Logger
from agl._contracts.options import Options, options_of, parse, reject_unknown
from agl._runner.options import RunnerOptions
from agl._storage.lineage import resolve_model, resolve_pins
from agl._storage.opening import HELPER_KEY_VARIABLE, with_password
from agl._training.invocation import Invocation
from agl._training.options import CoreOptions
from agl._training.reward_parts import choose_rewards

Function = str | Callable[..., Any]


@dataclass(frozen=True)
class Program:
    """The user's agent: a function, a command or an environment. `reward` scores the last two."""

    agent: Function | None
    command: str | None
    reward: Function | None
    env: str | None = None
    env_args: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if sum(map(bool, (self.agent, self.command, self.env))) != 1:
            raise UsageError("give one agent: file.py:function, --command with --reward, or --env")
        if not self.env and bool(self.command) != bool(self.reward):
            raise UsageError(
                "--command and --reward go together: give both, or --command and --judge"
            )
        if self.env_args and not self.env:
            raise UsageError("env_args are an environment's: pass --env, or leave them out")


class EnvOptions(Options):
    env: str | None = None
    env_args: dict[str, Any] = Field(default={})


def take_environment(values: dict[str, Any]) -> dict[str, Any]:
    """Removes `env` and `env_args` from the settings, and returns them checked."""
    given = {key: values.pop(key) for key in EnvOptions.model_fields if key in values}
    return parse(EnvOptions, given).model_dump()


class Plan:
    """Checked settings, and the plugins that they choose."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values
        self.given = values
        """The settings of this command, without those that a stored run adds."""
        self.pinned: dict[str, str] = {}
        """What a model's name stood for when the run began."""
        self.pins: dict[str, str] = {}
        """What the run's engine has pinned."""
        self.invocation: Invocation | None = None
        """What `agl train` was given, for the run folder to remember."""
        self.holds_out = False
        """Whether the run set its validation tasks aside itself."""
        self.began = time.monotonic()
        """When the setting `minutes` began to count."""
        core = self.core = parse(CoreOptions, values)
        self.rewards = choose_rewards(core)
        self.loggers: list[Logger] = [
            registry.load_plugin("logger", name)() for name in core.log_to
        ]
        kinds: list[type[Options]] = [CoreOptions]
        if "algorithm" in values:
            algorithm, options = self.algorithm()
            kinds.append(type(options))
            if isinstance(algorithm, BringsEngine) and not core.engine:
                reject_unknown(values, kinds)  # it brings an engine, which takes its settings
                return
        kinds.append(type(self.engine_options()))
        # Evaluation needs no algorithm installed, unless the settings speak of one.
        others = set(values).difference(*(kind.model_fields for kind in kinds))
        if others and core.algorithm in registry.registry().targets["algorithm"]:
            kinds.append(type(self.algorithm()[1]))
        reject_unknown(values, kinds)

    def algorithm(self) -> tuple[Algorithm, Options]:
        algorithm_class = registry.load_plugin("algorithm", self.core.algorithm)
        options = parse(options_of(algorithm_class), self._values)
        return algorithm_class(options), options

    def engine_options(self, name: str | None = None) -> Options:
        engine_class = registry.load_plugin("engine", name or self.core.engine_name)
        return parse(options_of(engine_class), self._values)

    def spec(self, model: str, endpoint: str | None, *, training: bool) -> EngineSpec:
        return EngineSpec(
            self.pinned.get(model) or resolve_model(model),
            endpoint,
            self.core.device,
            self.core.seed,
            training,
            self.pins if model in self.pinned else resolve_pins(model),
        )

    def engine(self, model: str, *, training: bool) -> Engine:
        spec = self.spec(model, self.core.endpoint, training=training)
        return registry.load_plugin("engine", self.core.engine_name)(spec, self.engine_options())

    def other_engine(self, model: str, name: str | None, endpoint: str | None) -> Engine:
        """Of the run's own kind, unless a kind or an endpoint is named."""
        if not (name or endpoint):
            return self.engine(model, training=False)
        name, spec = name or "endpoint", self.spec(model, endpoint, training=False)
        # The policy's key goes to no other server than the policy's.
        own, other = (urlsplit(each or "")[:2] for each in (self.core.endpoint, endpoint))
        if os.environ.get(HELPER_KEY_VARIABLE) or (self.core.endpoint and own != other):
            spec = dataclasses.replace(spec, key_variable=HELPER_KEY_VARIABLE)
        return registry.load_plugin("engine", name)(spec, self.engine_options(name))


def runner_spec(
    options: RunnerOptions, program: Program, run: str, store: str, gateway: str
) -> RunnerSpec:
    shared = options.model_dump(
        include={"concurrency", "lease", "adapters", "python", "policy_models"}
    )
    shared |= options.model_dump(include={"workspace", "workspace_reads", "workspace_memory_mb"})
    shared["runners"] = max(options.bounds[1], 1)
    return RunnerSpec(run, with_password(store), gateway, **shared, **vars(program))
