"""Lessons: tuned text that the gateway adds to an agent's system message.

Each list is a prompt resource, under a name that no parameter can have.
"""

import json
from collections.abc import Collection, Mapping, Sequence
from os.path import commonpath
from urllib.parse import quote, unquote

from agl._contracts.chat import Message

HEADING = "Follow these lessons from earlier tasks:"
OPENINGS = "agl.openings"
"""JSON: how each named agent's calls begin. In use, an agent seldom says its name."""
_GENERAL = "agl.lessons"
_SYSTEM = ("system", "developer")
_ENOUGH_SHARED = 40  # characters of an opening


def name_for(agent: str | None) -> str:
    """The resource of this agent's list. None gives that for every call with no list of its own."""
    return f"{_GENERAL}.{quote(agent, safe=' ')}" if agent else _GENERAL


def chosen(names: Collection[str], agent: str | None) -> str | None:
    """Which of these resources applies to the agent's calls."""
    return next((name for name in (name_for(agent), _GENERAL) if name in names), None)


def by_agent(prompts: Mapping[str, str]) -> dict[str, str]:
    """The lists among a run's prompts. The general one is under ""."""
    own = {name: text for name, text in prompts.items() if name.startswith(_GENERAL)}
    return {unquote(name[len(_GENERAL) + 1 :]): text for name, text in own.items()}


def templates(prompts: Mapping[str, str]) -> dict[str, str]:
    """The others: those that fill the agent's parameters."""
    return {name: text for name, text in prompts.items() if not name.startswith("agl.")}


def added(messages: Sequence[Message], text: str, *, is_raw: bool = False) -> list[Message]:
    """After the agent's own system message, or as one. A raw prompt has them in front."""
    # A history from `previous_response_id` has them already, as may a prompt with them pasted in.
    if not text or any(text in text_of(each) for each in messages if each["role"] in _SYSTEM):
        return list(messages)
    if is_raw:
        return [messages[0] | {"content": f"{text}\n\n{text_of(messages[0])}"}]
    if not messages or messages[0]["role"] not in _SYSTEM:
        return [{"role": "system", "content": text}, *messages]
    own, more = messages[0].get("content") or "", f"\n\n{text}"
    content = own + more if isinstance(own, str) else [*own, {"type": "text", "text": more}]
    return [messages[0] | {"content": content}, *messages[1:]]


def removed(messages: Sequence[Message]) -> list[Message]:
    """Without the lessons in a system message."""
    kept = []
    for each in messages:
        own, found, _ = text_of(each).partition(HEADING)
        if not (found and each["role"] in _SYSTEM):
            kept.append(each)
        elif own.strip():
            kept.append(each | {"content": own.removesuffix("\n\n")})
    return kept


def opening(messages: Sequence[Message]) -> str:
    return "".join(map(text_of, removed(messages)[:1]))


def recognized(prompts: Mapping[str, str], messages: Sequence[Message]) -> str | None:
    """The one agent whose calls in training began most like this call."""
    text, shared = opening(messages), {}
    for agent, known in json.loads(prompts.get(OPENINGS, "{}")).items():
        size = len(commonpath([known, text]))
        if known and size >= min(len(known), _ENOUGH_SHARED):
            shared[agent] = size, size == len(known)
    best = [agent for agent, fit in shared.items() if fit == max(shared.values())]
    return best[0] if len(best) == 1 else None


def text_of(message: Message) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(p.get("text") or "" for p in content)
