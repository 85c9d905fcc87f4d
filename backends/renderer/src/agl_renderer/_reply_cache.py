"""Remembers the tokens of recent replies, to splice them into the requests that repeat them."""

import hashlib
import json
from array import array
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from agl.plugin import Message
from agl_renderer._replies import Reply
from agl_renderer._thinking import ThinkingState

_MAX_TOKENS = 2_000_000


@dataclass(frozen=True)
class CachedReply:
    prompt_text: str
    thought: ThinkingState
    reply: Reply
    ids: "array[int]"
    """The prompt and the reply."""
    ended: bool
    """Whether `ids` ends with an end token."""
    quoted_end_tokens: int
    """How often the reply writes an end token's text using ordinary tokens."""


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


class ReplyCache:
    """Drops the oldest beyond 2 million tokens. Such a reply is then tokenized from its text."""

    def __init__(self) -> None:
        self._entries: OrderedDict[bytes, CachedReply] = OrderedDict()
        self._tokens = 0

    def get(self, key: bytes) -> CachedReply | None:
        return self._entries.get(key)

    def put(self, key: bytes, entry: CachedReply) -> None:
        if replaced := self._entries.pop(key, None):
            self._tokens -= len(replaced.ids)
        self._entries[key] = entry
        self._tokens += len(entry.ids)
        while self._tokens > _MAX_TOKENS:
            self._tokens -= len(self._entries.popitem(last=False)[1].ids)
