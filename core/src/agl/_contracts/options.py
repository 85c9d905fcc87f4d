"""Settings: one flat set of keys, shared out among the core and the chosen plugins."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import (
    Any,
    ClassVar,
    Literal,
    Protocol,
    TypeVar,
    get_args,
    get_origin,
    runtime_checkable,
)

import yaml
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from agl._contracts.errors import UsageError, suggest


class Options(BaseModel):
    """A plugin's settings. A field with `frozen=True` may not change when a run resumes."""

    model_config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)
    removed: ClassVar[dict[str, str]] = {}
    """Settings that earlier releases had, each with what to do instead."""

    @classmethod
    def migrated(cls, stored: dict[str, Any]) -> dict[str, Any]:
        """A run's settings as an earlier release stored them, in today's terms."""
        return {key: value for key, value in stored.items() if key not in cls.removed}

    @field_validator("*", mode="before")
    @classmethod
    def _from_text(cls, value: Any, info: ValidationInfo) -> Any:
        """`--set` gives text: YAML for a list or a mapping, or a list's items between commas."""
        kind = cls.model_fields[info.field_name or ""].annotation
        shapes = {get_origin(each): get_args(each) for each in (*get_args(kind), kind)}
        if isinstance(value, str) and shapes.keys() & {list, dict}:
            if dict not in shapes and not value.lstrip().startswith("["):
                return [item.strip() for item in value.split(",") if item.strip()]
            try:
                value = yaml.safe_load(value)
            except yaml.YAMLError:
                raise ValueError("not valid YAML") from None
        if shapes.get(dict) in ((str, Any), (str, str | Any)):  # pydantic converts any other type
            return _entry_from_text(value, keeps_text=shapes[dict][1] is not Any)
        return value


def _entry_from_text(value: Any, *, keeps_text: bool) -> Any:
    """`--set verl.trainer.nnodes=2` gives the text "2", and `...=false` text that would be true.

    In a `dict[str, Any]`, text that spells a boolean, number, list or mapping becomes one. In a
    `dict[str, str | Any]` only a boolean does. Environment variables always stay text.
    """
    if isinstance(value, Mapping):
        return {
            key: each if "env_vars" in str(key) else _entry_from_text(each, keeps_text=keeps_text)
            for key, each in value.items()
        }
    if isinstance(value, str) and value.lower() in ("true", "false"):
        return value.lower() == "true"
    if isinstance(value, str) and not keeps_text:
        with contextlib.suppress(ValueError):  # JSON first: to YAML, 1e-6 is text
            return json.loads(value)
        with contextlib.suppress(yaml.YAMLError, ValueError):
            parsed = yaml.safe_load(value)
            if isinstance(parsed, float | bool) or value.startswith(tuple("[{'")):
                return parsed
    return value


class ReturnOptions(Options):
    exhausted_reward: Literal["lowest", "drop"] | float = Field(
        default="lowest",
        description="The outcome of a rollout that used up its calls or its context: `lowest`, "
        "`drop` or a number.",
    )
    failure_reward: Literal["lowest", "drop"] | float = Field(
        default="lowest",
        description="The same choices, for an agent that raised or timed out after a reply.",
    )


class ScoreOptions(ReturnOptions):
    by: str | None = Field(
        default=None,
        min_length=1,
        description="A column of the held-out tasks. Each of its values gets a score, and counts "
        "as one unit in the intervals.",
    )
    judge: str | None = Field(
        default=None,
        min_length=1,
        frozen=True,
        description="What a good answer is, in words. A judge's verdicts then take the place of "
        "the agent's reward.",
    )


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


def reject_unknown(values: Mapping[str, Any], kinds: Sequence[type[Options]]) -> None:
    known = {key for kind in kinds for key in kind.model_fields}
    removed = {key: advice for kind in kinds for key, advice in kind.removed.items()}
    for key in values:
        if key in removed and key not in known:
            raise UsageError(f"{key} is no longer a setting: {removed[key]}")
        if key not in known:
            raise UsageError(f"unknown setting {key!r}: {suggest(key, known)}")


@runtime_checkable
class Configurable(Protocol):
    """An engine's or an algorithm's class that has settings."""

    Options: type[Options]


def options_of(plugin: Any) -> type[Options]:
    return plugin.Options if isinstance(plugin, Configurable) else Options
