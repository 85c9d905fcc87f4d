"""Finds a simulated user that the policy plays: its calls would be trained as the agent's."""

from collections.abc import Sequence

from agl._contracts.chat import SIMULATED_USER
from agl._contracts.trajectories import Span

_Speaker = tuple[str | None, str]
"""An agent's name, and the message with which its conversation opens."""

ADVICE = (
    f'If one plays the user, make its calls inside `with agl.agent("{SIMULATED_USER}")`, or send '
    "that name in the header AGL-Agent: a frozen model then answers them, and they are not trained."
)


def heard_as_user(calls: Sequence[Span]) -> dict[tuple[_Speaker, _Speaker], bool]:
    """The pairs in which the first's reply came to the second as a user's whole message.

    The value is whether it came in mid-conversation, which a step of a pipeline does not.
    """
    said: dict[str, set[_Speaker]] = {}
    heard: dict[tuple[_Speaker, _Speaker], bool] = {}
    for call in calls:
        if not (messages := call.model_call["messages"]):
            continue
        listener, has_replied = (call.agent, _text(messages[0].get("content"))), False
        for message in messages:
            has_replied |= message["role"] == "assistant"
            if message["role"] == "user":
                for speaker in said.get(_text(message.get("content")), set()) - {listener}:
                    heard[speaker, listener] = has_replied or heard.get((speaker, listener), False)
        for choice in call.model_call["choices"]:
            if text := _text(choice["message"].get("content")):
                said.setdefault(text, set()).add(listener)
    return heard


def _text(content: object) -> str:
    if isinstance(content, list):
        content = "".join(part.get("text", "") for part in content)
    return str(content or "").strip()
