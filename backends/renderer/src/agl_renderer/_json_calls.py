"""Calls that are one JSON object with a name and arguments: Hermes, Llama 3, older Mistral."""

import json
import re
from dataclasses import dataclass
from typing import Any

from agl_renderer._arguments import as_arguments, loose_regex, read_json, skip_space
from agl_renderer._calls import Call, Parameters
from agl_renderer._lark import Lark, Schema

_PYTHON_TAG = "<|python_tag|>"  # Llama 3 may put it before a call, though its template does not


@dataclass(frozen=True)
class JsonCalls:
    opener: str
    closer: str
    arguments_key: str = "arguments"

    @classmethod
    def like(cls, written: str, call: Call) -> "JsonCalls | None":
        """The syntax in which a template wrote this call. None unless it wrote JSON."""
        start = max(written.find("{"), 0)
        try:
            value, end = read_json(written, start)
        except ValueError:
            return None
        if not isinstance(value, dict) or value.get("name") != call.name:
            return None
        key = next((key for key, item in value.items() if item == call.arguments), None)
        return cls(written[:start].lstrip(), written[end:], key) if key else None

    @property
    def start_marker(self) -> str:
        return re.split(r"(?<=[>\]])|\s", self.opener)[0]

    def read(self, text: str, tools: Parameters) -> tuple[str, list[Call]]:
        if not self.opener:
            return self._read_bare(text, tools)
        opener, closer = re.compile(loose_regex(self.opener)), self.closer.strip()
        content, calls, at = "", [], 0
        while found := opener.search(text, at):
            content += text[at : found.start()]
            more, at = self._read_list(text, found.end())
            calls += more
            if at < len(text) and not text.startswith(closer, at):
                raise ValueError("the call is not closed")
            at += len(closer)
        return content + text[at:], calls

    def grammar(self, lark: Lark, name: str, parameters: Schema) -> str:
        before = f'{self.opener}{{"name": {json.dumps(name)}, "{self.arguments_key}": '
        return f"{lark.text(before)} {lark.json(parameters)} {lark.text('}' + self.closer)}"

    def _read_bare(self, text: str, tools: Parameters) -> tuple[str, list[Call]]:
        """With no marker, JSON counts as a call only if it names one of the request's tools."""
        content, tagged, rest = text.rpartition(_PYTHON_TAG)
        try:
            calls, end = self._read_list(rest, 0)
        except ValueError:
            if tagged:
                raise
            return text, []
        if not tagged and (end < len(rest) or any(call.name not in tools for call in calls)):
            return text, []
        return content + rest[end:], calls

    def _read_list(self, text: str, at: int) -> tuple[list[Call], int]:
        calls = []
        while True:
            value, at = read_json(text, at)
            calls.append(self._call(value))
            if not text.startswith((",", ";"), at := skip_space(text, at)):
                return calls, at
            at += 1

    def _call(self, value: Any) -> Call:
        if not (isinstance(value, dict) and isinstance(value.get("name"), str)):
            raise ValueError("the call has no name")
        keys = (self.arguments_key, "arguments", "parameters")
        arguments = next((value[key] for key in keys if key in value), None)
        return Call(value["name"], as_arguments(arguments), value.get("id"))


HERMES = JsonCalls("<tool_call>\n", "\n</tool_call>")
