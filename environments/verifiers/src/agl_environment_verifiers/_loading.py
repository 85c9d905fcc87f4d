"""Loads a verifiers environment so that it runs here, and sends nothing out."""

import copy
import os
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, ValidationError

from agl import UsageError

# A client with no URL of its own, even one that a reward builds, would call Prime's servers. This
# is no address, so such a call fails. Configs read it as their classes are imported.
_NOWHERE = "no-endpoint-was-given:"
os.environ.setdefault("PRIME_INFERENCE_URL", _NOWHERE)

from verifiers.v1 import Env  # noqa: E402
from verifiers.v1.configs.agent import agent_config_fields  # noqa: E402
from verifiers.v1.configs.client import PRIME_INFERENCE_HOST, BaseClientConfig  # noqa: E402
from verifiers.v1.utils import loaders  # noqa: E402

_LOCAL = ("subprocess", "docker", "podman", "apptainer")
_CHAT = "agl_verifiers_chat"


def load(name: str, args: dict[str, Any]) -> Env[Any]:
    given = _nested(args)
    given["taskset"] = {**given.get("taskset", {}), "id": name}
    try:
        config = loaders.resolve_env_config(copy.deepcopy(given))
        for role in agent_config_fields(config):
            given[role] = _localized(config, role, given.get(role, {}))
        config = loaders.resolve_env_config(given)
        _check(config, args)
        return loaders.load_environment(config)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, ("env_args", *problem["loc"])))
        raise UsageError(f"verifiers:{name}: {place}: {problem['msg']}") from None
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise UsageError(f"verifiers:{name} cannot be loaded: {error}") from None


def _localized(config: Any, role: str, given: dict[str, Any]) -> dict[str, Any]:
    """Replaces the defaults that are hosted, or that give the model a shell on this machine."""
    agent, own = getattr(config, role), dict(given)
    runtime = agent.runtime.type
    if runtime not in _LOCAL and "runtime" not in given:
        own["runtime"] = {"type": (runtime := "subprocess")}
    harness = config.agent_harnesses()[role].id
    if runtime == "subprocess" and (harness == "null" or (harness == "bash" and not agent.harness)):
        own["harness"] = {**given.get("harness", {}), "id": _CHAT}
    return own


def _check(config: Any, args: dict[str, Any]) -> None:
    for place, value in _walk(config, "env_args"):
        kind = getattr(value, "type", None)
        if place.endswith(".runtime") and kind and kind not in _LOCAL:
            raise UsageError(f"{place} is {kind}, which is hosted: set {place}.type=docker")
        if isinstance(value, BaseClientConfig) and (
            value.base_url == _NOWHERE
            or (PRIME_INFERENCE_HOST in value.base_url and value.base_url not in str(args))
        ):
            raise UsageError(
                f"{place} would send the conversation to Prime's servers: give it a base_url"
            )
    task = loaders.task_type(config.taskset.id)
    for role, harness in config.agent_harnesses().items():
        runs_code = loaders.harness_class(harness.id).EXECUTES_CODE or task.NEEDS_CONTAINER
        if runs_code and getattr(config, role).runtime.type == "subprocess":
            raise UsageError(
                f"this environment would run the model's commands on this machine: set "
                f"env_args.{role}.runtime.type=docker"
            )


def _walk(value: Any, place: str) -> Iterator[tuple[str, Any]]:
    yield place, value
    if isinstance(value, BaseModel | dict | list):
        items = value.items() if isinstance(value, dict) else value
        for key, each in enumerate(items) if isinstance(value, list) else items:
            yield from _walk(each, f"{place}.{key}")


def _nested(args: dict[str, Any]) -> dict[str, Any]:
    """`--set env_args.taskset.split=test` gives the key "taskset.split"."""
    whole: dict[str, Any] = {}
    for key, value in sorted(copy.deepcopy(args).items()):
        *path, last = key.split(".")
        inner = whole
        for name in path:
            if not isinstance(inner := inner.setdefault(name, {}), dict):
                raise UsageError(f"env_args.{key}: {name} is given as a value too")
        inner[last] = value
    return whole
