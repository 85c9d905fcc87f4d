"""Turns a chat's replies into tokens, and sees that no thought is lost on the way."""

import re
from typing import Any

from agl.plugin import ChatRequest, Message, RequestError, Triplet, capabilities
from agl_algorithm_rl._chats import Chat

_THOUGHT = re.compile(r"\A\s*<think>(?!\s*</think>).*?</think>\s*", re.DOTALL)


def encode_chat(
    engine: capabilities.Renders, chat: Chat, agent: str | None, defaults: dict[str, Any]
) -> list[Triplet]:
    """`defaults` are the run's `extra` fields, and the row's own come first."""
    extra, calls = _merged(defaults, chat.extra), []
    may_drop_thoughts = _turns_thinking_off(defaults) and _turns_thinking_off(extra)
    for index in chat.replies:
        request = ChatRequest(chat.messages[:index], chat.tools, extra=extra, agent=agent)
        reply, bare = chat.messages[index], _without_thought(chat.messages[index])
        calls.append(call := engine.encode(request, reply))
        if bare != reply and not may_drop_thoughts and engine.encode(request, bare) == call:
            raise RequestError(
                "a reply has a thought (`reasoning_content`, `reasoning`, `thinking`, `thought` "
                "or <think>), which the chat template leaves out: turn thinking on, or set "
                "reasoning_effort=none to learn the replies alone"
            )
    return calls


def _merged(defaults: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    variables = dict(defaults.get("chat_template_kwargs", {}))
    if "reasoning_effort" in own:
        variables.pop("enable_thinking", None)
    variables |= own.get("chat_template_kwargs", {})
    return defaults | own | {"chat_template_kwargs": variables}


def _turns_thinking_off(extra: dict[str, Any]) -> bool:
    thinks = extra.get("reasoning_effort") != "none"
    return not extra.get("chat_template_kwargs", {}).get("enable_thinking", thinks)


def _without_thought(reply: Message) -> Message:
    bare = {key: value for key, value in reply.items() if key != "reasoning_content"}
    if isinstance(text := bare["content"], str):
        bare["content"] = _THOUGHT.sub("", text)
    return bare
