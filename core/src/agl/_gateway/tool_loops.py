"""Notices a rollout that makes one tool call again and again, and always gets the same result."""

from dataclasses import dataclass
from typing import Any

from agl._contracts.chat import Message

MOST_REPEATS = 5


@dataclass
class ToolLoop:
    _turn: Any = None
    _length: int = 0
    _repeats: int = 0

    def is_stuck(self, messages: list[Message]) -> bool:
        """Takes each call's messages. A history that has not grown is a retry or another sample."""
        replies = [n for n, each in enumerate(messages) if each["role"] == "assistant"]
        reply, *results = messages[replies[-1] :] if replies else [{}]
        calls = [each.get("function") for each in reply.get("tool_calls") or ()]
        turn = calls and (calls, [each.get("content") for each in results])
        if not turn or turn != self._turn:
            self._repeats = 1
        elif len(messages) > self._length:
            self._repeats += 1
        self._turn, self._length = turn, len(messages)
        return self._repeats >= MOST_REPEATS
