"""Reads a reply's text as reasoning, content and tool calls."""

import json
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field

from agl.plugin import ChatRequest, Message
from agl_renderer._calls import Call, CallSyntax
from agl_renderer._messages import PLAIN_ID
from agl_renderer._template import Template
from agl_renderer._thinking import ThinkingState


@dataclass(frozen=True)
class Reply:
    thought: str
    content: str
    calls: list[Call] = field(default_factory=list)
    unparsed: bool = False
    stop: str | None = None
    is_thinking: bool = False
    """Whether it was cut off inside its thought."""

    def matches(self, other: "Reply") -> bool:
        ours, theirs = ((r.thought, r.content.strip(), r.calls) for r in (self, other))
        return ours == theirs

    def message(self, history: Sequence[Message]) -> Message:
        message: Message = {"role": "assistant", "content": self.content}
        if self.thought:
            message["reasoning_content"] = self.thought
        if not self.calls:
            return message
        used = {call.get("id") for each in history for call in each.get("tool_calls") or ()}
        calls = []
        for call in self.calls:
            own = isinstance(call.id, str) and PLAIN_ID.fullmatch(call.id) and call.id not in used
            used.add(id := call.id if own else secrets.token_hex(5)[:9])
            arguments = json.dumps(call.arguments, ensure_ascii=False)
            function = {"name": call.name, "arguments": arguments}
            calls.append({"id": id, "type": "function", "function": function})
        return message | {"content": self.content or None, "tool_calls": calls}


def read_reply(
    text: str,
    request: ChatRequest,
    template: Template,
    state: ThinkingState,
    syntax: CallSyntax | None = None,
) -> Reply:
    """Nothing inside the thought is a call or a stop string."""
    thinking = template.thinking
    thought, answer = thinking.split(text, state) if thinking else ("", text)
    if answer is None:
        return Reply(thought, "", is_thinking=True)
    stop = min((each for each in request.stop if each in answer), key=answer.index, default=None)
    answer = answer.partition(stop)[0] if stop else answer
    calls, unparsed = [], False
    if request.tools and request.tool_choice != "none":
        functions = (tool["function"] for tool in request.tools)
        tools = {each["name"]: each.get("parameters") or {} for each in functions}
        for each in (syntax or template.calls, *template.other_calls):
            try:
                content, calls = each.read(answer, tools)
            except (ValueError, RecursionError):
                unparsed = True  # all of it stays text
                continue
            if calls:
                answer, unparsed = content, False
                break
    if thinking and thinking.format.markup:
        answer = re.sub(thinking.format.markup, "", answer)
    return Reply(thought, answer.strip() if calls else answer, calls, unparsed, stop)
