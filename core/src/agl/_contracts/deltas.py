"""A conversation is stored once: a call's span holds only what it adds to an earlier call.

Its `base` names that call, and says how many of its messages and tokens (the first reply's
included) come first, and whether the tools are the same.
"""

import dataclasses
from collections import deque
from collections.abc import Sequence
from typing import Any

from agl._contracts.trajectories import Span

Attributes = dict[str, Any]
_MAX_RECENT = 16


def _with_reply(call: Attributes) -> tuple[list[Any], list[int]]:
    reply = call["choices"][0]
    return [*call["messages"], reply["message"]], call["prompt_ids"] + reply["token_ids"]


def _common_prefix(first: list[Any], second: list[Any]) -> int:
    """Its length, by binary search: comparing slices is far faster than a Python loop."""
    low, high = 0, min(len(first), len(second))
    if first[:1] != second[:1]:
        return 0
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low


class RecentCalls:
    """The last calls of one attempt that the store holds."""

    def __init__(self) -> None:
        self._calls: deque[tuple[str, list[Any], list[int], Any]] = deque(maxlen=_MAX_RECENT)

    def compact(self, call: Attributes) -> Attributes:
        if not self._calls:
            return call
        id, messages, tokens, tools = max(
            reversed(self._calls), key=lambda earlier: _common_prefix(earlier[1], call["messages"])
        )
        base = {
            "call": id,
            "messages": _common_prefix(messages, call["messages"]),
            "tokens": _common_prefix(tokens, call["prompt_ids"]),
            "tools": tools == call["tools"],
        }
        return call | {
            "base": base,
            "messages": call["messages"][base["messages"] :],
            "prompt_ids": call["prompt_ids"][base["tokens"] :],
            "tools": [] if base["tools"] else call["tools"],
        }

    def remember(self, id: str, call: Attributes) -> None:
        messages, tokens = _with_reply(call)
        if self._calls and _common_prefix(last := self._calls[-1][1], messages) >= len(last) - 1:
            self._calls.pop()  # the new call contains the previous one
        self._calls.append((id, messages, tokens, call["tools"]))


def expanded(spans: Sequence[Span]) -> list[Span]:
    """An attempt's stored spans, with each call's messages and tokens restored in full."""
    whole: dict[str, Span] = {}
    for span in spans:
        if span.kind == "model" and "base" in span.attributes:
            call = dict(span.attributes)
            base = call.pop("base")
            earlier = whole[base["call"]].attributes
            messages, tokens = _with_reply(earlier)
            call["messages"] = messages[: base["messages"]] + call["messages"]
            call["prompt_ids"] = tokens[: base["tokens"]] + call["prompt_ids"]
            call["tools"] = earlier["tools"] if base["tools"] else call["tools"]
            span = dataclasses.replace(span, attributes=call)
        whole[span.id] = span
    return list(whole.values())
