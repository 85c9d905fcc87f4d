"""The store's methods as JSON: one route each, derived from the Store protocol."""

import base64
import dataclasses
import functools
import inspect
import json
import math
from collections.abc import Mapping
from hashlib import sha256
from typing import Any, get_type_hints

from pydantic import Base64Bytes, BaseModel, ConfigDict, TypeAdapter, ValidationError, create_model

from agl._contracts.errors import RequestError
from agl._contracts.rollouts import Outcome
from agl._contracts.store import Store

PREFIX = "/v1/store/"
QUEUE = "queue:"
"""In place of a run's id, `queue:NAME` means the run that is training on that queue."""
METHODS = {
    name: getattr(Store, name)
    for name in dir(Store)
    if name[0] != "_" and name not in ("open", "close")
}
# Stores keep these as JSON. All other text and numbers go into columns and indexes.
_UNCHECKED = ("task", "attributes", "error", "value", "sampling", "resources", "text")
_UNCHECKED += ("step_rewards", "agent_rewards", "parts", "parts_error")
_MAX_NAME = 250


@functools.cache
def arguments_of(method: str) -> type[BaseModel]:
    hints, (_, *parameters) = _hints(method), inspect.signature(METHODS[method]).parameters.values()
    fields: dict[str, Any] = {
        p.name: (hints[p.name], ... if p.default is p.empty else p.default) for p in parameters
    }
    return create_model(f"{method}_arguments", __config__=ConfigDict(extra="forbid"), **fields)


@functools.cache
def result_of(method: str) -> TypeAdapter[Any]:
    return TypeAdapter(_hints(method)["return"])


def _hints(method: str) -> dict[str, Any]:
    hints = get_type_hints(METHODS[method])
    return {name: Base64Bytes if hint is bytes else hint for name, hint in hints.items()}


def encode(value: Any) -> bytes:
    # Python's own JSON, since pydantic's refuses text with half a surrogate pair.
    def plain(other: Any) -> Any:
        if isinstance(other, bytes):
            return base64.b64encode(other).decode()
        if isinstance(other, Mapping):
            return dict(other)
        return vars(other) if dataclasses.is_dataclass(other) else list(other)

    return json.dumps(value, default=plain, separators=(",", ":")).encode()


def decode_arguments(method: str, body: bytes) -> dict[str, Any]:
    try:
        arguments = dict(arguments_of(method).model_validate(json.loads(body)))
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        where = ".".join(map(str, problem["loc"])) or "the body"
        raise RequestError(f"{where}: {problem['msg']}") from None
    except (ValueError, RecursionError):
        raise RequestError("the body is not valid JSON") from None
    for name, value in arguments.items():
        _check(name, list(value) if name == "notes" else value)
    if arguments.get("limit", 1) < 1:
        raise RequestError("limit: must be 1 or more")
    if method == "put_image" and sha256(arguments["data"]).hexdigest() != arguments["digest"]:
        raise RequestError("digest: must be the SHA-256 of the data, in hex")
    return arguments


def _check(name: str, value: Any) -> None:
    if name in _UNCHECKED:
        return
    if isinstance(value, Outcome) and (value.reward is None) != bool(value.reason):
        raise RequestError("outcome: give a reward or a reason, and not both")
    if isinstance(value, str) and not (value.isprintable() and len(value) <= _MAX_NAME):
        raise RequestError(f"{name}: must be at most {_MAX_NAME} printable characters")
    if isinstance(value, int | float) and name != "values" and not abs(value) < _bound(value):
        raise RequestError(f"{name}: out of range")
    if dataclasses.is_dataclass(value):
        for key, inner in vars(value).items():
            if not (name == "spans" and key in ("name", "agent")):
                _check(key, inner)
    elif isinstance(value, Mapping | list):
        for inner in [*value, *value.values()] if isinstance(value, Mapping) else value:
            _check(name, inner)


def _bound(number: float) -> float:
    return 2**31 if isinstance(number, int) else math.inf
