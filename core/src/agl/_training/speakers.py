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


def are_several(calls: Sequence[Span]) -> bool:
    """Nodes of a graph that go on with one conversation are one speaker, whatever their names."""
    speakers = {_speaker(call) for call in calls if call.model_call["messages"]}
    return len({name for name, _ in speakers}) > 1 and len({first for _, first in speakers}) > 1


def heard_as_user(calls: Sequence[Span]) -> dict[tuple[_Speaker, _Speaker], bool]:
    """The pairs in which the first's reply came to the second as a user's whole message.

    The value is whether it came in mid-conversation, which a step of a pipeline does not.
    """
    said: dict[str, set[_Speaker]] = {}
    heard: dict[tuple[_Speaker, _Speaker], bool] = {}
    for call in calls:
        if not (messages := call.model_call["messages"]):
            continue
        listener, has_replied = _speaker(call), False
        for message in messages:
            has_replied |= message["role"] == "assistant"
            if message["role"] == "user":
                for speaker in said.get(_text(message.get("content")), set()) - {listener}:
                    heard[speaker, listener] = has_replied or heard.get((speaker, listener), False)
        for choice in call.model_call["choices"]:
            if text := _text(choice["message"].get("content")):
                said.setdefault(text, set()).add(listener)
    return heard


def _speaker(call: Span) -> _Speaker:
    return call.agent, _text(call.model_call["messages"][0].get("content"))


def _text(content: object) -> str:
    if isinstance(content, list):
        content = "".join(part.get("text", "") for part in content)
    return str(content or "").strip()
