"""Reads chats in OpenAI's fine-tuning format, whether JSON or Arrow has held them.

Arrow pads each object with the keys of all the others, as nulls. To avoid that, people store
`tools` or `messages` as JSON text.
"""

import json
import re
import secrets
from dataclasses import dataclass
from typing import Any

from agl import UsageError

_ROLES = ("system", "developer", "user", "assistant", "tool")
# A column called `image` may also name a container's.
_IMAGE = re.compile(r"^data:image/|\.(png|jpe?g|webp|gif|bmp|tiff?)\b", re.IGNORECASE)


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]
    replies: list[int]
    """The indices of the messages to imitate."""


def read_chat(row: dict[str, Any], number: int) -> Chat:
    try:
        return _read(row)
    except ValueError as error:
        raise UsageError(f"training row {number}: {error}") from None


def read_reply(message: dict[str, Any]) -> dict[str, Any]:
    """An assistant's message, as the chat API would send it. A tool call may lack its id."""
    reply = _message(message | {"role": "assistant"}, [])
    for call in reply.get("tool_calls", ()):
        function, arguments = call["function"], call["function"].get("arguments", {})
        function["arguments"] = arguments if isinstance(arguments, str) else json.dumps(arguments)
        call.setdefault("type", "function")
        call.setdefault("id", secrets.token_hex(5)[:9])  # Mistral's templates insist on nine
    return reply


def _read(row: dict[str, Any]) -> Chat:
    messages, tools = _objects(row, "messages"), _unpadded(_objects(row, "tools"))
    if not messages or any(message.get("role") not in _ROLES for message in messages):
        raise ValueError(
            "with chats=true, `messages` must be a list of messages in OpenAI's format, whose "
            f"roles are among {', '.join(_ROLES)}"
        )
    if row.get("functions") or any(message.get("function_call") for message in messages):
        raise ValueError("write `functions` and `function_call` as `tools` and `tool_calls`")
    if any(message.get("weight") not in (None, 0, 1) for message in messages):
        raise ValueError("a message's `weight` is 0 or 1")
    replies = [
        index
        for index, message in enumerate(messages)
        if index and message["role"] == "assistant" and message.get("weight") != 0
    ]
    if not replies:
        raise ValueError("no assistant's reply follows a message, or each has `weight` 0")
    try:
        messages = _with_images([_message(message, tools) for message in messages], row)
        return Chat(messages, tools, replies)
    except (LookupError, TypeError, AttributeError):
        raise ValueError("its `tools` or `tool_calls` are not in OpenAI's format") from None


def _with_images(messages: list[dict[str, Any]], row: dict[str, Any]) -> list[dict[str, Any]]:
    """TRL's layout: the column `images` or `image` fills the parts of type "image", in order."""
    column = row.get("images") or row.get("image") or []
    given = [v for v in (column if isinstance(column, list) else [column]) if _IMAGE.search(str(v))]
    parts = [p for m in messages if isinstance(m["content"], list) for p in m["content"]]
    places = [part for part in parts if part["type"] == "image"]
    user = next((message for message in messages if message["role"] == "user"), None)
    if given and user and not any(part["type"] in ("image", "image_url") for part in parts):
        places, own = [{"type": "image"} for _ in given], user["content"] or []
        own = [{"type": "text", "text": own}] if isinstance(own, str) else own
        user["content"] = places + own
    empty = sum(not (part.get("image") or part.get("url")) for part in places)
    if empty and empty != len(given):
        raise ValueError(f"its messages have places for {empty} images, and it holds {len(given)}")
    for part in places:
        url = part.get("image") or part.get("url") or given.pop(0)
        part.clear()
        part |= {"type": "image_url", "image_url": {"url": url}}
    return messages


def _objects(row: dict[str, Any], key: str) -> list[dict[str, Any]]:
    def decoded(value: Any) -> Any:
        try:
            return json.loads(value) if isinstance(value, str) else value
        except ValueError:
            raise ValueError(f"`{key}` holds text that is not JSON") from None

    found = decoded(row.get(key) or []) or []
    if isinstance(found, list) and all(isinstance(each, dict) for each in map(decoded, found)):
        return list(map(decoded, found))
    raise ValueError(f"`{key}` must be a list of objects")


def _message(message: dict[str, Any], tools: list[dict[str, Any]]) -> dict[str, Any]:
    clean: dict[str, Any] = {"role": message["role"], "content": None, **_unpadded(message)}
    clean.pop("weight", None)
    schemas = {f["name"]: f.get("parameters", {}) for f in (t.get("function", t) for t in tools)}
    calls: list[Any] = clean.get("tool_calls") or []
    originals: list[Any] = message.get("tool_calls") or []
    for call, given in zip(calls, originals, strict=True):
        if isinstance(arguments := given["function"].get("arguments"), dict):
            # A null that the tool requires was meant.
            required = schemas.get(call["function"]["name"], {}).get("required", ())
            kept = {k: v for k, v in arguments.items() if v is not None or k in required}
            call["function"]["arguments"] = {k: _unpadded(v) for k, v in kept.items()}
    return clean


def _unpadded(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_unpadded, value))
    if not isinstance(value, dict):
        return value
    nullable = "default" in value and '"null"' in json.dumps(
        [value.get("type"), value.get("anyOf")]
    )
    return {
        key: _unpadded(each)
        for key, each in value.items()
        if each is not None or (key == "default" and nullable)
    }
