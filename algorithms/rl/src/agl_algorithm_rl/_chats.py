"""Reads a training row as a chat in OpenAI's format, whether JSON, CSV or Arrow has held it."""

import json
import re
import secrets
from dataclasses import dataclass
from typing import Any

from agl import UsageError
from agl_algorithm_rl._chat_layouts import messages_in
from agl_algorithm_rl._chat_messages import (
    THOUGHT_KEYS,
    is_learned,
    objects,
    read_message,
    unpadded,
)

# A column called `image` may also name a container's.
_IMAGE = re.compile(r"^data:image/|\.(png|jpe?g|webp|gif|bmp|tiff?)\b", re.IGNORECASE)
_IMAGE_TAG = re.compile(r"\n?<image>\n?")
_THOUGHT_COLUMNS = {*THOUGHT_KEYS, "think", "rationale", "cot", "complex_cot", "chain_of_thought"}
# Columns with which other trainers change the prompt, or what is learned.
_REFUSED_COLUMN = re.compile(
    r"(\w+_)?masks?|loss(_\w+)?|train_on_\w+|\w+_to_train|input_ids|chat_template|documents"
    r"|audios?|videos?"
)
# These change nothing while they are 1, or true.
_WEIGHT_COLUMNS = ("weight", "sample_weight", "train", "trainable", "kto_tag")


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]
    replies: list[int]
    """The indices of the messages to imitate."""
    extra: dict[str, Any]
    """The row's own `chat_template_kwargs` and `reasoning_effort`."""


def read_chat(row: dict[str, Any], number: int) -> Chat:
    try:
        return _read(row)
    except ValueError as error:
        raise UsageError(f"training row {number}: {error}") from None


def read_reply(message: dict[str, Any]) -> dict[str, Any]:
    """An assistant's message, as the chat API would send it. A tool call may lack its id."""
    reply = read_message(message | {"role": "assistant"}, [])
    for call in reply.get("tool_calls", ()):
        function, arguments = call["function"], call["function"].get("arguments", {})
        function["arguments"] = arguments if isinstance(arguments, str) else json.dumps(arguments)
        call.setdefault("type", "function")
        call.setdefault("id", secrets.token_hex(5)[:9])  # Mistral's templates insist on nine
    return reply


def _read(row: dict[str, Any]) -> Chat:
    given, prompt = messages_in(row)
    tools = _tools(row)
    messages = _with_images([read_message(message, tools) for message in given], row)
    _check_columns(row, messages)
    replies = [n for n, each in enumerate(given) if is_learned(each) and n and n not in prompt]
    if not replies:
        raise ValueError("no assistant's reply follows a message, or none is to be learned")
    for index, message in enumerate(messages):
        asks_nothing = message["role"] == "user" and message["content"] is None
        if asks_nothing or (index in replies and _is_empty(message)):
            raise ValueError(f"message {index + 1}, the {message['role']}'s, is empty")
    return Chat(messages, tools, replies, _template_fields(row))


def _is_empty(message: dict[str, Any]) -> bool:
    content = message["content"] or ""
    if isinstance(content, list):
        content = "".join(part.get("text", "an image") for part in content)
    return not (content.strip() or message.get("tool_calls"))


def _tools(row: dict[str, Any]) -> list[dict[str, Any]]:
    if row.get("functions"):
        raise ValueError("write `functions` as `tools`")
    tools = [
        tool if "function" in tool else {"type": "function", "function": tool}
        for tool in unpadded(objects(row.get("tools"), "tools"))
    ]
    for function in (tool["function"] for tool in tools):
        if not (isinstance(function, dict) and "name" in function):
            raise ValueError("each of `tools` needs a `function` with a `name`")
        if "input_schema" in function or not isinstance(function.get("parameters", {}), dict):
            raise ValueError("each of `tools` has its schema as an object, in `parameters`")
    return tools


def _template_fields(row: dict[str, Any]) -> dict[str, Any]:
    given = unpadded(objects(row.get("chat_template_kwargs"), "chat_template_kwargs"))
    variables = {key: value for each in given for key, value in each.items()}
    if row.get("enable_thinking") not in (None, ""):
        variables.setdefault("enable_thinking", row["enable_thinking"])
    words = {"true": True, "false": False}  # a CSV file gives text, which would be true
    variables = {k: words.get(str(v).lower(), v) for k, v in variables.items()}
    fields = {"chat_template_kwargs": variables, "reasoning_effort": row.get("reasoning_effort")}
    return {key: value for key, value in fields.items() if value}


def _check_columns(row: dict[str, Any], messages: list[dict[str, Any]]) -> None:
    for key, value in row.items():
        if value in (None, "", [], {}):
            continue
        name = key.lower()
        if name in _THOUGHT_COLUMNS and not _holds(messages, str(value).strip()):
            raise ValueError(
                f"no reply holds its `{key}`: put that in a reply's `reasoning_content`, or take "
                "the column out"
            )
        is_weighted = name in _WEIGHT_COLUMNS and value != 1
        is_token_labels = name == "labels" and isinstance(value, list) and -100 in value
        is_bad_example = name == "label" and value is False
        if _REFUSED_COLUMN.fullmatch(name) or is_weighted or is_token_labels or is_bad_example:
            raise ValueError(
                f"SFT cannot obey its `{key}`: take the column or the row out. A reply with "
                '"weight": 0 is not learned'
            )


def _holds(messages: list[dict[str, Any]], text: str) -> bool:
    replies = (each for each in messages if each["role"] == "assistant")
    return any(text in f"{each.get('reasoning_content', '')}{each['content']}" for each in replies)


def _with_images(messages: list[dict[str, Any]], row: dict[str, Any]) -> list[dict[str, Any]]:
    """The column `images` or `image` fills TRL's parts of type "image", or LLaVA's tags."""
    column = row.get("images") or row.get("image") or []
    given = [v for v in (column if isinstance(column, list) else [column]) if _IMAGE.search(str(v))]
    for message in messages if given else ():
        if isinstance(text := message["content"], str) and message["role"] == "user":
            message["content"] = _as_parts(text) if _IMAGE_TAG.search(text) else text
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


def _as_parts(text: str) -> list[dict[str, Any]]:
    first, *rest = ([{"type": "text", "text": t}] * bool(t) for t in _IMAGE_TAG.split(text))
    return first + [part for after in rest for part in ({"type": "image"}, *after)]
