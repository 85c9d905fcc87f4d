"""Reads the tool calls in a reply, and gives the grammar of a forced one."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from agl_renderer._arguments import NAME, Arguments, check_serializable, loose_regex, parser_for
from agl_renderer._families import ChatFormat
from agl_renderer._lark import Lark, Schema

Parameters = Mapping[str, Schema]
"""The schema of each tool's arguments, by its name."""


@dataclass(frozen=True)
class Call:
    name: str
    arguments: Arguments
    id: str | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        """Refuses a call that the agent could not send back as JSON. It then stays text."""
        check_serializable({self.name: self.arguments})
        if not self.name:
            raise ValueError("the call has no name")


class CallSyntax(Protocol):
    @property
    def start_marker(self) -> str:
        """The text that begins a call. Empty if a call is bare JSON."""
        ...

    def read(self, text: str, tools: Parameters) -> tuple[str, list[Call]]:
        """The text outside the calls, and the calls. Raises ValueError if any call is malformed."""
        ...

    def grammar(self, lark: Lark, name: str, parameters: Schema) -> str: ...


class PatternCalls:
    """The syntax that a ChatFormat describes."""

    def __init__(self, format: ChatFormat) -> None:
        self.format = format
        self._before, _, self._after = format.call.partition("{arguments}")
        opener = self._before.partition("{name}")[0]
        # The first tag begins a call, even if what follows it is wrong.
        first_tag = re.match(r".*?[>\]]|.*", opener.strip())
        self.start_marker = first_tag[0] if first_tag else opener
        places = {"{name}": rf"\s*+(?P<name>{NAME})\s*+", "{id}": r"(?P<id>\w{1,256})"}
        pieces = re.split(r"(\{name\}|\{id\})", self._before)
        self._head = re.compile(
            format.head or "".join(places.get(p) or loose_regex(p) for p in pieces)
        )
        self._tail = re.compile(rf"\s*{loose_regex(self._after)}")
        self._arguments = parser_for(format.argument, format.quote, self._after)

    def read(self, text: str, tools: Parameters) -> tuple[str, list[Call]]:
        content, calls, at = "", [], 0
        while head := self._head.search(text, at):
            content += text[at : head.start()]
            name = head["name"]
            arguments, at = self._arguments.read(text, head.end(), tools.get(name, {}))
            if not (tail := self._tail.match(text, at)):
                raise ValueError("the call is not closed")
            calls.append(Call(name, arguments, head.groupdict().get("id")))
            at = tail.end()
        content += text[at:]
        if self.start_marker in content:
            raise ValueError("a call is malformed")
        for mark in filter(None, self.format.around_calls if calls else ()):
            content = content.replace(mark, "")
        return content, calls

    def opening(self, name: str, call_id: str) -> str:
        return self._before.replace("{name}", name).replace("{id}", call_id)

    def grammar(self, lark: Lark, name: str, parameters: Schema) -> str:
        first, last = self.format.around_calls
        around_id = (first + self.opening(name, "{id}")).split("{id}")
        opening = " /[a-zA-Z0-9]{9}/ ".join(map(lark.text, around_id))
        arguments = self._arguments.grammar(lark, parameters)
        return f"{opening} {arguments} {lark.text(self._after + last)}"
