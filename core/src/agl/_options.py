"""Settings: one flat set of keys, shared out among the core and the chosen plugins."""

import re
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self, TypeVar, get_args, get_origin

import yaml
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from agl._errors import UsageError, suggest
from agl._textfiles import read_text


class Options(BaseModel):
    """A plugin's settings. A field with `frozen=True` may not change when a run resumes."""

    model_config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)

    @field_validator("*", mode="before")
    @classmethod
    def _from_text(cls, value: Any, info: ValidationInfo) -> Any:
        """`--set` gives text: YAML for a list or a mapping, or a list's items between commas."""
        kind = cls.model_fields[info.field_name or ""].annotation
        shapes = {get_origin(each) for each in (kind, *get_args(kind))}
        if not (isinstance(value, str) and shapes & {list, dict}):
            return value
        if dict in shapes or value.lstrip().startswith("["):
            try:
                return yaml.safe_load(value)
            except yaml.YAMLError:
                raise ValueError("not valid YAML") from None
        return [item.strip() for item in value.split(",") if item.strip()]


class RunnerOptions(Options):
    executor: str | None = None
    python: str | None = None
    adapters: list[str] | None = None
    runners: int = Field(default=1, ge=0)
    max_runners: int | None = Field(default=None, ge=1)
    concurrency: int = Field(default=64, ge=1)
    lease: float = Field(default=30.0, ge=1)
    queue: str | None = Field(default=None, pattern=r"^[\w.-]{1,100}$")

    @property
    def bounds(self) -> tuple[int, int]:
        return self.runners, self.max_runners or self.runners

    @model_validator(mode="after")
    def _is_ordered(self) -> Self:
        if self.runners > self.bounds[1]:
            raise ValueError("max_runners is below runners, which is the fewest to keep")
        return self


class RewardPart(Options):
    model_config = ConfigDict(extra="forbid")

    use: str
    """agent, model, judge, human, or a rule as file.py:function."""
    name: str = ""
    weight: float = 1.0
    model: str | None = None
    engine: str | None = None
    endpoint: str | None = Field(default=None, exclude=True)  # it may hold a key
    rubric: str = ""
    share: float = Field(default=0.1, gt=0, lt=1)

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.use not in ("agent", "model", "judge", "human") and ":" not in self.use:
            raise ValueError("`use` is agent, model, judge, human or file.py:function")
        if self.use in ("model", "judge") and not self.model:
            raise ValueError(f"a part that uses a {self.use} needs `model`")
        self.name = self.name or self.use.rpartition(":")[2]
        return self


class ReturnOptions(Options):
    exhausted_reward: Literal["lowest", "drop"] | float = "lowest"
    failure_reward: Literal["lowest", "drop"] | float = "drop"


class CoreOptions(RunnerOptions, ReturnOptions):
    model: str = Field(min_length=1, frozen=True)
    algorithm: str = Field(default="grpo", frozen=True)
    engine: str | None = None
    endpoint: str | None = None
    store: str | None = Field(default=None, frozen=True)
    run: str | None = None
    device: str = "auto"
    seed: int = Field(default=0, ge=0, lt=2**63, frozen=True)
    steps: int = Field(default=100, ge=1)
    agent_match: str | None = None
    timeout: float = Field(default=600.0, gt=0)
    attempts: int = Field(default=3, ge=1)
    max_tokens: int | None = Field(default=None, ge=1)
    max_calls: int = Field(default=100, ge=1)
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    val_temperature: float | None = Field(default=0.0, ge=0)
    success_reward: float = 1.0
    rewards: list[RewardPart] = []
    budget: float | None = Field(default=None, gt=0)
    token_budget: int | None = Field(default=None, ge=1)
    log_to: list[Literal["tensorboard", "wandb"]] = []

    @property
    def engine_name(self) -> str:
        return self.engine or ("endpoint" if self.endpoint else "torch")

    @property
    def request_defaults(self) -> dict[str, Any]:
        """The `extra` fields of every call to the run's model, unless the call sets them."""
        names = {"chat_template_kwargs", "reasoning_effort"}
        return {name: value for name, value in self.model_dump(include=names).items() if value}

    @field_validator("chat_template_kwargs")
    @classmethod
    def _has_booleans(cls, values: dict[str, Any]) -> dict[str, Any]:
        """`--set chat_template_kwargs.enable_thinking=false` gives text, which would be true."""
        words = {"true": True, "false": False}
        return {k: words.get(v.lower(), v) if isinstance(v, str) else v for k, v in values.items()}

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
        if uses and set(uses) <= {"judge", "human"}:
            raise ValueError("validation cannot use a judge or people: add {use: agent} or a rule")
        return parts

    @field_validator("agent_match")
    @classmethod
    def _is_a_pattern(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"not a regular expression ({error})") from None
        return pattern


SomeOptions = TypeVar("SomeOptions", bound=Options)


def parse(kind: type[SomeOptions], values: Mapping[str, Any]) -> SomeOptions:
    try:
        return kind(**{key: values[key] for key in kind.model_fields if key in values})
    except ValidationError as error:
        problem = error.errors()[0]
        message = problem["msg"].removeprefix("Value error, ")
        if not problem["loc"]:
            raise UsageError(message) from None
        key = str(problem["loc"][0])
        if problem["type"] == "missing":
            raise UsageError(f"no {key} was given: pass --{key}, or set it in the config") from None
        inside = "".join(f" at {place}" for place in problem["loc"][2:3] if key == "rewards")
        raise UsageError(f"setting {key}={values.get(key)!r}: {message}{inside}") from None


def folded(values: Mapping[str, Any]) -> dict[str, Any]:
    """A key such as `verl.trainer.nnodes` is an entry of the mapping `verl`."""
    whole = {key: value for key, value in values.items() if "." not in key}
    for key, value in values.items():
        name, dot, entry = key.partition(".")
        if dot:
            if not isinstance(mapping := whole.get(name) or {}, Mapping):
                raise UsageError(f"setting {key}: {name} is given as text too; give one or other")
            whole[name] = {**mapping, entry: value}
    return whole


def reject_unknown(values: Mapping[str, Any], kinds: Sequence[type[Options]]) -> None:
    known = {key for kind in kinds for key in kind.model_fields}
    for key in values:
        if key not in known:
            raise UsageError(f"unknown setting {key!r}: {suggest(key, known)}")


def options_of(plugin: Any) -> type[Options]:
    return getattr(plugin, "Options", Options)


def read_config(path: Path) -> dict[str, Any]:
    suffix = path.suffix.lower()
    if suffix not in (".yaml", ".yml", ".toml"):
        raise UsageError(f"{path}: a config must be a .yaml or .toml file")
    text = read_text(path)
    try:
        values = tomllib.loads(text) if suffix == ".toml" else yaml.load(text, _UniqueKeyLoader)
    except (tomllib.TOMLDecodeError, yaml.YAMLError, RecursionError) as error:
        raise UsageError(f"{path}: not valid ({' '.join(str(error).split())})") from None
    if not isinstance(values, dict | None):
        raise UsageError(f"{path}: a config must map setting names to values")
    return {str(key).replace("-", "_"): value for key, value in (values or {}).items()}


class _UniqueKeyLoader(yaml.SafeLoader):
    """Plain YAML keeps the last of two equal keys, without a word."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in names[:index]:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} sets {key.value!r} again")
        return super().construct_mapping(node, deep)


def parse_assignment(text: str) -> tuple[str, Any]:
    """`key=value` from the command line. The value stays text until its setting's type reads it."""
    key, separator, value = text.partition("=")
    if not separator:
        raise UsageError(f"--set {text}: write it as key=value")
    return key.strip().replace("-", "_"), None if value.lower() in ("null", "none") else value
