"""Reads one message of a dataset. Each of its keys is obeyed, known to be a note, or refused."""

import json
from typing import Any

from agl.plugin import Message

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "function_call": "assistant"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai"), "assistant")
_ROLES |= dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool")

THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking", "thought")
# The value with which each says that a message is learned.
_LOSS_FLAGS = dict.fromkeys(("weight", "train", "training", "trainable", "loss"), True)
_LOSS_FLAGS |= {"loss_mask": True, "step_loss_mask": True, "loss_weight": True, "masked": False}
_PASSED_ON = ("name", "tool_call_id")
_NOTES = {"id", "index", "timestamp", "created", "created_at", "model", "source", "language"}
_NOTES |= {"lang", "meta", "metadata", "annotations", "finish_reason", "usage", "logprobs"}
_NOTES |= {"cache_control", "provider_specific_fields", "signature", "markdown"}
_KEYS = {"role", "content", "tool_calls", *_PASSED_ON, *THOUGHT_KEYS, *_LOSS_FLAGS}


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and bool(value.get("role") or value.get("from"))


def role_of(message: Message) -> str:
    given = message.get("role") or message.get("from")
    if not (role := _ROLES.get(str(given).lower())):
        raise ValueError(f"a message's `role` is {given!r}, and not one of {', '.join(_ROLES)}")
    return role


def is_learned(message: Message) -> bool:
    """A reply is, unless one of its keys says otherwise."""
    is_reply, says = role_of(message) == "assistant", {}
    for key, learned in _LOSS_FLAGS.items():
        if (value := message.get(key)) is not None:
            if value not in (0, 1):
                raise ValueError(f"a message's `{key}` is 0 or 1, or false or true")
            says[value == learned] = key
    if len(says) > 1:
        raise ValueError(f"a message's `{says[True]}` and `{says[False]}` disagree")
    if True in says and not is_reply:
        raise ValueError(
            f"`{says[True]}` asks to learn a {role_of(message)} message, and SFT learns only "
            "replies: take it out"
        )
    return is_reply and False not in says


def read_message(message: Message, tools: list[dict[str, Any]]) -> Message:
    """In OpenAI's format, with any thought as `reasoning_content`."""
    role = role_of(message)
    given = {key: value for key, value in message.items() if value is not None}
    if "role" not in given:
        given = _from_sharegpt(given)
    if given.get("function_call"):
        raise ValueError("write `function_call` as `tool_calls`")
    _refuse_others(given, _KEYS, "a message")
    content, thoughts = _content(given.get("content"), role)
    thoughts += dict.fromkeys(_text(given[key], key) for key in THOUGHT_KEYS if given.get(key))
    if len(thoughts) > 1 or (thoughts and role != "assistant"):
        keys = ", ".join(f"`{key}`" for key in THOUGHT_KEYS if given.get(key)) or "`thinking`"
        raise ValueError(f"only a reply has a thought, and only one: see {keys}")
    clean = {"role": role, "content": content} | {k: given[k] for k in _PASSED_ON if k in given}
    if thoughts:
        clean["reasoning_content"] = thoughts[0]
    if calls := given.get("tool_calls"):
        clean["tool_calls"] = [_call(call, tools) for call in objects(calls, "tool_calls")]
    return clean


def objects(value: Any, key: str) -> list[dict[str, Any]]:
    """A list of them, or one. The list, or each of them, may be JSON text."""

    def decoded(each: Any) -> Any:
        try:
            return json.loads(each) if isinstance(each, str) else each
        except ValueError:
            raise ValueError(f"`{key}` holds text that is not JSON") from None

    found = decoded(value or []) or []
    found = list(map(decoded, found)) if isinstance(found, list) else [found]
    if not all(isinstance(each, dict) for each in found):
        raise ValueError(f"`{key}` must be a list of objects")
    return found


def unpadded(value: Any) -> Any:
    """Arrow pads each object with the keys of all the others, as nulls."""
    if isinstance(value, list):
        return list(map(unpadded, value))
    if not isinstance(value, dict):
        return value
    nullable = "default" in value and '"null"' in json.dumps(
        [value.get("type"), value.get("anyOf")]
    )
    return {
        key: unpadded(each)
        for key, each in value.items()
        if each is not None or (key == "default" and nullable)
    }


def _from_sharegpt(message: Message) -> Message:
    renamed = {"from": "role"} | ({} if "content" in message else {"value": "content"})
    message = {renamed.get(key, key): value for key, value in message.items()}
    if message["role"] == "function_call":
        calls = objects(message.pop("content", None), "function_call")
        message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    return message


def _content(content: Any, role: str) -> tuple[Any, list[str]]:
    """Without the thoughts among its parts, and those thoughts."""
    is_parts = isinstance(content, list) and all(
        isinstance(part, dict) and "type" in part for part in content
    )
    if role == "tool" and isinstance(content, dict | list) and not (is_parts and content):
        return json.dumps(unpadded(content), ensure_ascii=False), []
    if not is_parts:
        return None if content is None else _text(content, "content"), []
    parts, thoughts = [], []
    for part in unpadded(content):
        if part["type"] in ("text", "input_text", "output_text"):
            _refuse_others(part, {"type", "text"}, "a part of `content`")
            parts.append({"type": "text", "text": _text(part.get("text", ""), "text")})
        elif part["type"] == "thinking":
            _refuse_others(part, {"type", "thinking"}, "a part of `content`")
            thoughts.append(_text(part.get("thinking", ""), "thinking"))
        else:
            parts.append(part)
    return parts, ["\n".join(thoughts)] * any(thoughts)


def _text(value: Any, key: str) -> str:
    if type(value) not in (str, int, float):
        raise ValueError(f"`{key}` must be text, and is {json.dumps(value):.60}")
    return str(value)


def _call(call: dict[str, Any], tools: list[dict[str, Any]]) -> dict[str, Any]:
    function = call.get("function")
    if not (isinstance(function, dict) and function.get("name")):
        raise ValueError("each of `tool_calls` needs a `function` with a `name`")
    _refuse_others(call, {"type", "function"}, "a tool call")
    _refuse_others(function, {"name", "arguments"}, "a tool call's `function`")
    clean = unpadded(call)
    if isinstance(arguments := function.get("arguments"), dict):
        # A null that the tool requires was meant.
        schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
        required = (schemas.get(function["name"]) or {}).get("required", ())
        kept = {k: v for k, v in arguments.items() if v is not None or k in required}
        clean["function"]["arguments"] = {k: unpadded(v) for k, v in kept.items()}
    return clean


def _refuse_others(fields: dict[str, Any], known: set[str], what: str) -> None:
    """Any other key may hold the text, or say that it is not to be learned."""
    for key in sorted(fields.keys() - known - _NOTES):
        if fields[key] not in (None, "", [], {}):
            names = ", ".join(f"`{name}`" for name in sorted(known))
            raise ValueError(
                f"{what} has the key `{key}`, which SFT does not read: take it out, or rename it "
                f"to one of {names}"
            )
