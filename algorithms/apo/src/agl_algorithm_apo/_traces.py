"""What a rollout shows: an account of it for a critic, and an example for a prompt."""

import json
from typing import Any

from agl.plugin import Trajectory, return_of
from agl_algorithm_apo._templates import Example, filled_frame, placeholders, readable

_MESSAGE_CHARS, _MESSAGES = 1200, 12


def _text(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "".join(part.get("text") or "" for part in content)
    return content


def _short(text: str) -> str:
    half = _MESSAGE_CHARS // 2
    return text if len(text) <= _MESSAGE_CHARS else f"{text[:half]} [...] {text[-half:]}"


def transcript(trajectory: Trajectory) -> str:
    lines = []
    for message in trajectory.conversation():
        calls = [call.get("function") for call in message.get("tool_calls") or ()]
        lines.append(
            f"{message['role']}: {_short(_text(message) + json.dumps(calls) * bool(calls))}"
        )
    if len(lines) > _MESSAGES:
        lines[_MESSAGES // 2 : -_MESSAGES // 2] = ["[...]"]
    return "\n".join(lines)


def feedback(trajectory: Trajectory) -> str:
    rollout = trajectory.rollout
    words = [span.attributes.get("feedback") for span in trajectory.spans if span.kind == "reward"]
    if rollout.reward is None:
        last_line = (rollout.error or "").strip().rpartition("\n")[2]
        words.append(f"It failed ({rollout.reason}): {last_line}")
    else:
        words.append(f"The reward is {return_of(rollout):g}.")
    return _short(" ".join(str(each) for each in words if each))


def example(trajectory: Trajectory, template: str) -> Example | None:
    """From the first call that the template brought about, if that was answered in words."""
    for call in trajectory.calls:
        texts, choice = list(map(_text, call.attributes["messages"])), call.attributes["choices"][0]
        if placeholders(template):
            asked = filled_frame(template, texts[-1])
        elif readable(template).strip() in "\n".join(texts[:-1]):  # a system prompt
            asked = f"User: {texts[-1]}\nAssistant:"
        else:
            continue
        if asked:
            reply = _text(choice["message"])
            fits = reply.strip() and len(asked + reply) <= 4 * _MESSAGE_CHARS
            return (asked, reply) if fits else None
    return None
