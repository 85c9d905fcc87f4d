"""Brings OpenAI's messages into the plain form that chat templates expect."""

import contextlib
import json
from typing import Any

from agl.plugin import RequestError

Message = dict[str, Any]


def normalise(message: Message) -> Message:
    plain = {
        "role": "system" if message["role"] == "developer" else message["role"],
        "content": _text(message.get("content")),
    }
    for key in ("name", "tool_call_id", "reasoning_content"):
        if message.get(key):
            plain[key] = message[key]
    if calls := message.get("tool_calls"):
        plain["tool_calls"] = [_call(call) for call in calls]
    return plain


def _text(content: str | list[dict[str, Any]] | None) -> str:
    if not isinstance(content, list):
        return content or ""
    for part in content:
        if part["type"] != "text":
            message = f"a message holds a part of type {part['type']!r}, and this model takes text"
            raise RequestError(message, "unsupported_content")
    return "\n".join(part.get("text") or "" for part in content)


def _call(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"].get("arguments") or {}
    with contextlib.suppress(ValueError):  # then the history is shown as the agent wrote it
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    function = {"name": call["function"]["name"], "arguments": arguments}
    return {"id": call.get("id"), "type": "function", "function": function}
