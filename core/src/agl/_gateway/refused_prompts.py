"""What is kept of a prompt that was too long: enough to see what made it so."""

from collections.abc import Sequence
from typing import Any

from agl._contracts.chat import Message
from agl._contracts.lessons import text_of

_MOST_MESSAGES = 32
_MOST_CHARACTERS = 4000


def abridged(messages: Sequence[Message]) -> dict[str, Any]:
    """The messages since the last reply, as text, and how many came before them."""
    replies = [n for n, each in enumerate(messages, 1) if each["role"] == "assistant"]
    earlier = max([0, len(messages) - _MOST_MESSAGES, *replies])
    return {"earlier": earlier, "messages": list(map(_shortened, messages[earlier:]))}


def _shortened(message: Message) -> Message:
    text, half = text_of(message), _MOST_CHARACTERS // 2
    if (more := len(text) - _MOST_CHARACTERS) > 0:
        text = f"{text[:half]}\n[{more:,} characters are left out]\n{text[-half:]}"
    return {key: message[key] for key in ("role", "tool_call_id") if key in message} | {
        "content": text
    }
