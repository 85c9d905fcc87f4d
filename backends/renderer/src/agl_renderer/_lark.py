"""Builds a grammar in llguidance's Lark, for a reply that is more than one JSON value."""

import json
import re
from collections.abc import Mapping
from typing import Any

Schema = dict[str, Any]

# For llguidance. Free whitespace lets a small model fill its whole reply with blanks.
JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Lark:
    """Each method returns an expression. `tokens` are the tokenizer's added ones, by text."""

    def __init__(self, tokens: Mapping[str, int]) -> None:
        self._tokens = tokens
        self._rules: list[str] = []

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def rule(self, body: str = "", attributes: str = "") -> str:
        self._rules.append(f"r{len(self._rules)}{attributes}: {body}")
        return f"r{len(self._rules) - 1}"

    def complete(self, name: str, body: str) -> None:
        """Give a body to a rule that was made empty, so that it could refer to itself."""
        self._rules[int(name[1:])] += body

    def text(self, text: str) -> str:
        """An added token matches no text in llguidance, and must be given by its id."""
        return " ".join(
            f"<[{self._tokens[piece]}]>" if piece in self._tokens else json.dumps(piece)
            for piece in self._pieces(text)
        )

    def until(self, closer: str) -> str:
        """Any text, and then `closer`."""
        pieces = self._pieces(closer)
        first = next((n for n, piece in enumerate(pieces) if piece in self._tokens), None)
        if first is None:
            return self.rule(f"/(?s:.*){_escaped(closer)}/", "[lazy]")
        # The parser matches text, so also forbid writing the closer with ordinary tokens.
        name = f"T{len(self._rules)}"
        self._rules.append(f"{name}: /(?s:.*)/ & ~/(?s:.*){_escaped(pieces[first])}(?s:.*)/")
        return f"{name} {self.text(''.join(pieces[first:]))}"

    def json(self, schema: Schema) -> str:
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': JSON_LAYOUT})}")

    def regex(self, pattern: str) -> str:
        def escape(found: re.Match[str]) -> str:
            return {"/": r"\/", "\n": r"\n"}.get(found[0], found[0])

        return "/" + re.sub(r"\\.|[/\n]", escape, pattern) + "/"

    def _pieces(self, text: str) -> list[str]:
        inside = sorted((t for t in self._tokens if t.strip() and t in text), key=len)
        pattern = "|".join(map(re.escape, reversed(inside)))
        return list(filter(None, re.split(f"({pattern})", text) if inside else [text]))


def either(expressions: list[str]) -> str:
    return f"({' | '.join(expressions)})"


def _escaped(text: str) -> str:
    return "".join(c if c.isalnum() else f"\\x{{{ord(c):x}}}" for c in text)
