"""Remembers the tokens of recent replies, to splice them into the requests that repeat them."""

import hashlib
import json
from array import array
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from agl_renderer._messages import Message
from agl_renderer._replies import Reply
from agl_renderer._thinking import State

_MAX_TOKENS = 2_000_000


@dataclass(frozen=True)
class Turn:
    prompt_text: str
    thought: State
    reply: Reply
    ids: "array[int]"
    """The prompt and the reply."""
    ended: bool
    """Whether the last of them is an end token."""
    spelt_ends: int
    """How often the reply spells an end token in other tokens, as when it quotes one."""


def history_keys(conversation: str, tools: list[Any], messages: list[Message]) -> list[bytes]:
    """For each message, a digest of the conversation up to and including it."""
    digest = hashlib.sha256(json.dumps([conversation, tools]).encode())
    keys = []
    for message in messages:
        calls = [call["function"] for call in message.get("tool_calls", ())]
        said = [message["role"], message["content"], message.get("reasoning_content"), calls]
        digest.update(json.dumps(said, sort_keys=True).encode())
        keys.append(digest.digest())
    return keys


class Turns:
    """Bounded: a forgotten turn is merely rendered afresh."""

    def __init__(self) -> None:
        self._turns: OrderedDict[bytes, Turn] = OrderedDict()
        self._tokens = 0

    def get(self, key: bytes) -> Turn | None:
        return self._turns.get(key)

    def put(self, key: bytes, turn: Turn) -> None:
        if replaced := self._turns.pop(key, None):
            self._tokens -= len(replaced.ids)
        self._turns[key] = turn
        self._tokens += len(turn.ids)
        while self._tokens > _MAX_TOKENS:
            self._tokens -= len(self._turns.popitem(last=False)[1].ids)
