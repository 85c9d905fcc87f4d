"""Finds the messages in a row: OpenAI's, ShareGPT's, Alpaca's, or a prompt and its completion."""

import contextlib
from typing import Any

from agl.plugin import Message
from agl_algorithm_rl._chat_messages import is_message, objects, role_of

Row = dict[str, Any]

_CHATS = ("messages", "conversations", "conversation")
_SYSTEMS = ("system", "system_prompt")
_PROMPTS = ("prompt", "instruction", "question", "query", "problem")
_INPUTS = ("input", "context")
_COMPLETIONS = ("completion", "output", "response")
# Beside a completion, one of these is only the label that a reward reads.
_LABELS = ("solution", "answer")


def messages_in(row: Row) -> tuple[list[Message], range]:
    """As the row has them, and the indices of those that are only a prompt."""
    row = {key: value for key, value in row.items() if value is not None}
    if key := _one_of(row, _CHATS):
        history, prompt = [], objects(row[key], key)
        if not prompt or role_of(prompt[-1]) == "assistant":
            return _system(row, prompt) + prompt, range(0)
        if "chosen" in row:
            raise ValueError("SFT takes no preferences: rename `chosen` to `completion`")
        if not (reply := _one_of(row, _COMPLETIONS)):
            return _system(row, prompt) + prompt, range(0)
    else:
        present = (key for key in (*_COMPLETIONS, *_LABELS) if key in row)
        reply = _one_of(row, _COMPLETIONS) or next(present, None)
        history, prompt = _history(row), _prompt(row)
        if not (prompt and reply):
            raise ValueError(
                "with chats=true, a row needs `messages` in OpenAI's format, `conversations`, "
                "`instruction` and `output`, or `prompt` and `completion`. Its columns are "
                f"{', '.join(f'`{key}`' for key in row):.300}"
            )
    before = _system(row, history + prompt) + history
    messages = before + prompt + _messages(row, reply, "assistant")
    return messages, range(len(before), len(before) + len(prompt))


def _one_of(row: Row, keys: tuple[str, ...]) -> str | None:
    filled = [key for key in keys if row.get(key) not in (None, "", [])]
    if other := next((key for key in filled if row[key] != row[filled[0]]), None):
        raise ValueError(f"it has both `{filled[0]}` and `{other}`: keep the one that is meant")
    return next(iter(filled), None)


def _system(row: Row, messages: list[Message]) -> list[Message]:
    if not (key := _one_of(row, _SYSTEMS)):
        return []
    if not (messages and role_of(messages[0]) in ("system", "developer")):
        return [{"role": "system", "content": row[key]}]
    if row[key] not in messages[0].values():
        raise ValueError(f"it has both `{key}` and another system message: keep one")
    return []


def _history(row: Row) -> list[Message]:
    """Earlier turns, as messages or as pairs of a question and its reply."""
    history = row.get("history") or []
    if not (isinstance(history, list) and all(isinstance(each, list) for each in history)):
        return objects(history, "history")
    if any(len(pair) != 2 for pair in history):
        raise ValueError("`history` must hold pairs of a question and its reply")
    return [
        {"role": role, "content": text}
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _prompt(row: Row) -> list[Message]:
    keys = [key for key in (_one_of(row, _PROMPTS), *_INPUTS) if key and row.get(key, "") != ""]
    if len(keys) == 1:
        return _messages(row, keys[0], "user")
    if odd := next((key for key in keys if type(row[key]) not in (str, int, float)), None):
        raise ValueError(f"`{'` and `'.join(keys)}` make one message, so `{odd}` must be text")
    return [{"role": "user", "content": "\n\n".join(str(row[key]) for key in keys)}] * bool(keys)


def _messages(row: Row, key: str, role: str) -> list[Message]:
    """A column holds messages, or else the content of one in this role."""
    value = row[key]
    if isinstance(value, str):
        # Text may well be JSON with a key `role`, so only a list in known roles counts.
        with contextlib.suppress(ValueError):
            found = objects(value, key) if value.lstrip().startswith("[") else []
            if found and all(map(role_of, found)):
                return found
    elif any(map(is_message, value if isinstance(value, list) else [value])):
        return objects(value, key)
    return [{"role": role, "content": value}]
