"""Brings OpenAI's messages into the plain form that chat templates expect."""

import contextlib
import hashlib
import json
import re
from typing import Any

from agl.plugin import Message, RequestError
from agl_renderer import _images
from agl_renderer._arguments import check_serializable

Tools = list[dict[str, Any]]

KEYS = {"role", "content", "name", "tool_call_id", "tool_calls", "reasoning_content", "reasoning"}
PLAIN_ID = re.compile(r"[a-zA-Z0-9]{9}")
"""Mistral's templates take no other id for a call."""


def normalise(message: Message) -> Message:
    role = "system" if message["role"] == "developer" else message["role"]
    plain: Message = {"role": role, "content": _text(message.get("content"))}
    for key in ("name", "tool_call_id"):
        if message.get(key):
            plain[key] = message[key]
    if thought := message.get("reasoning_content") or message.get("reasoning"):
        plain["reasoning_content"] = thought
    if calls := message.get("tool_calls"):
        plain["tool_calls"] = [_call(call) for call in calls]
    return plain


def _text(content: str | list[dict[str, Any]] | None) -> str:
    if not isinstance(content, list):
        return content or ""
    text, after_text = "", False
    for part in content:
        if part["type"] == "image_url":
            text += _images.mark(_images.image_of(part)["url"])
        elif part["type"] == "text":
            text += "\n" * after_text + (part.get("text") or "")
        else:
            problem = f"a message holds a part of type {part['type']!r}"
            raise RequestError(f"{problem}, which this model cannot read", "unsupported_content")
        after_text = part["type"] == "text"
    return text


def _call(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        # Arguments that are not valid JSON stay as the agent wrote them.
        with contextlib.suppress(ValueError, RecursionError):
            check_serializable(parsed := json.loads(arguments))
            arguments = parsed
    function = {"name": call["function"]["name"], "arguments": arguments}
    return {"id": call.get("id"), "type": "function", "function": function}


def with_one_system_message(messages: list[Message]) -> list[Message]:
    """Merges the leading system messages. A later one stays in place, as a user message."""
    merged: list[Message] = []
    for index, message in enumerate(messages):
        roles = {message["role"], messages[index - 1]["role"]}
        if merged and "system" in roles and message["role"] in ("system", "user"):
            last = merged[-1]
            if last["role"] == "user" or last["role"] == message["role"] == "system":
                merged[-1] = last | {"content": f"{last['content']}\n\n{message['content']}"}
                continue
        is_late = merged and message["role"] == "system"
        merged.append(message | {"role": "user"} if is_late else message)
    return merged


def with_single_calls(messages: list[Message]) -> list[Message]:
    """A reply with several calls becomes one reply for each, followed by its result."""
    single: list[Message] = []
    waiting: list[Message] = []
    for message in messages:
        if message["role"] == "tool" and waiting:
            ids = [each["tool_calls"][0]["id"] for each in waiting]
            wanted = message.get("tool_call_id")
            single.append(waiting.pop(ids.index(wanted) if wanted in ids else 0))
        else:
            single, waiting = single + waiting if waiting else single, []
        if len(calls := message.get("tool_calls", ())) > 1:
            bare = {"role": "assistant", "content": ""}
            waiting = [(bare if n else message) | {"tool_calls": [c]} for n, c in enumerate(calls)]
        else:
            single.append(message)
    return single + waiting


def with_plain_ids(message: Message) -> Message:
    def plain(id: str | None) -> str:
        is_plain = id and PLAIN_ID.fullmatch(id)
        return f"{id}" if is_plain else hashlib.sha256(f"{id}".encode()).hexdigest()[:9]

    if message["role"] == "tool":
        return message | {"tool_call_id": plain(message.get("tool_call_id"))}
    calls = [call | {"id": plain(call["id"])} for call in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message


def with_content_in_thought(message: Message) -> Message:
    """Moves text beside tool calls into the thought, where gpt-oss's template expects it."""
    if not (message.get("tool_calls") and message["content"]):
        return message
    thought = "\n".join(filter(None, (message.get("reasoning_content"), message["content"])))
    return message | {"content": "", "reasoning_content": thought}
