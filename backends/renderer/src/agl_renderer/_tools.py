"""How tool calls are written: as the model's template has it, or else in the Hermes format."""

import json
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from agl_renderer._messages import Message

Tools = list[dict[str, Any]]
_DECODER = json.JSONDecoder()


@dataclass(frozen=True)
class CallFormat:
    """A call is `opener`, a JSON object with a name and its arguments, and `closer`."""

    opener: str
    closer: str
    arguments_key: str = "arguments"

    def parse(self, text: str) -> tuple[str, list[dict[str, Any]]]:
        """The words and the calls of a reply. If any call is malformed, all of it stays text."""
        opener, closer = self.opener.strip(), self.closer.strip()
        words, calls, rest = "", [], text
        while opener in rest and (opener or rest.strip()):
            before, rest = rest.split(opener, 1) if opener else ("", rest)
            words += before
            while True:
                try:
                    value, end = _DECODER.raw_decode(rest := rest.lstrip())
                except (ValueError, RecursionError):
                    return text, []
                if not (call := self._call(value)):
                    return text, []
                calls.append(call)
                rest = rest[end:].lstrip()
                if not rest.startswith((",", ";")):
                    break
                rest = rest[1:]
            if rest and not rest.startswith(closer):
                return text, []
            rest = rest.removeprefix(closer)
        return ((words + rest).strip(), calls) if calls else (text, [])

    def _call(self, value: Any) -> dict[str, Any] | None:
        if not (isinstance(value, dict) and isinstance(value.get("name"), str)):
            return None
        arguments = value.get(self.arguments_key)
        if not isinstance(arguments, dict):
            return None
        function = {"name": value["name"], "arguments": json.dumps(arguments, ensure_ascii=False)}
        # Mistral's templates take only ids of nine letters and digits.
        return {"id": secrets.token_hex(5)[:9], "type": "function", "function": function}


HERMES = CallFormat("<tool_call>\n", "\n</tool_call>")


def learn_format(render: Callable[[list[Message], Tools, bool], str]) -> CallFormat | None:
    """Have the template write a call, and see how it did. None unless it wrote JSON."""
    parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}}
    tool = {"name": "probe_tool", "description": "probe_purpose", "parameters": parameters}
    tools = [{"type": "function", "function": tool}]
    function = {"name": "probe_tool", "arguments": {"x": "y"}}
    call = {"id": "probe0000", "type": "function", "function": function}
    question = {"role": "user", "content": "probe_question"}
    try:
        called = render(
            [question, {"role": "assistant", "content": "", "tool_calls": [call]}], tools, False
        )
        spoke = render([question, {"role": "assistant", "content": "probe_words"}], tools, False)
    except Exception:
        return None
    if "probe_purpose" not in called or "probe_words" not in spoke:
        return None
    head, _, tail = spoke.partition("probe_words")
    written = called.removeprefix(head.rstrip()).removesuffix(tail).lstrip()
    start = written.find("{")
    try:
        value, end = _DECODER.raw_decode(written, max(start, 0))
    except ValueError:
        return None
    if (
        "probe_question" in written
        or not isinstance(value, dict)
        or value.get("name") != "probe_tool"
    ):
        return None
    key = next((key for key, item in value.items() if item == {"x": "y"}), None)
    return CallFormat(written[:start], written[end:], key) if key else None


def as_hermes(messages: list[Message], tools: Tools) -> list[Message]:
    """The same conversation for a template that knows only words."""
    plain: list[Message] = []
    for index, message in enumerate(messages):
        content = message["content"]
        if message["role"] == "tool":
            response = f"<tool_response>\n{content}\n</tool_response>"
            if index and messages[index - 1]["role"] == "tool":
                plain[-1]["content"] += f"\n{response}"
            else:
                plain.append({"role": "user", "content": response})
            continue
        calls = [
            HERMES.opener + json.dumps(call["function"], ensure_ascii=False) + HERMES.closer
            for call in message.get("tool_calls", ())
        ]
        words = {key: value for key, value in message.items() if key != "tool_calls"}
        plain.append(words | {"content": "\n".join(filter(None, [content, *calls]))})
    if not tools:
        return plain
    listing = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    guide = (
        f"You can call these functions:\n<tools>\n{listing}\n</tools>\n"
        "To call one, reply with its name and arguments as JSON, like this:\n"
        f'{HERMES.opener}{{"name": "function_name", "arguments": {{...}}}}{HERMES.closer}'
    )
    if plain[0]["role"] == "system":
        return [{"role": "system", "content": f"{plain[0]['content']}\n\n{guide}"}, *plain[1:]]
    return [{"role": "system", "content": guide}, *plain]
