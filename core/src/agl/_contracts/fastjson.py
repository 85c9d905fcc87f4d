"""JSON on the path of every model call. Pydantic's is the faster, but takes no lone surrogate."""

import json
from typing import Any

import pydantic_core


def dumps(value: Any) -> bytes:
    try:
        return pydantic_core.to_json(value)
    except ValueError:
        return json.dumps(value, default=vars, separators=(",", ":")).encode()


def loads(text: str | bytes) -> Any:
    try:
        return pydantic_core.from_json(text, cache_strings="keys")
    except (ValueError, TypeError):
        return json.loads(text)
