"""Turns a rollout into a transcript for the critic, or a few-shot example for a prompt."""

import functools
import json
import logging
from typing import Any

from agl.plugin import Trajectory, lessons, return_of
from agl_algorithm_apo._templates import Example, filled_frame, placeholders, readable

_MESSAGE_CHARS, _MESSAGES = 1200, 12
_IMAGE = "[an image]"
ATTEMPT = "<attempt>\n{}\nfeedback: {}\n</attempt>"


def _text(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "".join(_IMAGE if _is_image(part) else part.get("text") or "" for part in content)
    return content


def _is_image(part: dict[str, Any]) -> bool:
    return part.get("type") == "image_url"


def _shows_images(messages: list[dict[str, Any]]) -> bool:
    lists = (each["content"] for each in messages if isinstance(each.get("content"), list))
    return any(_is_image(part) for parts in lists for part in parts)


@functools.cache
def _warn_of_images() -> None:
    logging.getLogger("agl").warning(
        "The agent sends images. Prompts are scored with them, but the critic reads %s in their "
        "place, and no call with one becomes an example in a prompt.",
        _IMAGE,
    )


def _short(text: str) -> str:
    half = _MESSAGE_CHARS // 2
    return text if len(text) <= _MESSAGE_CHARS else f"{text[:half]} [...] {text[-half:]}"


def transcript(trajectory: Trajectory) -> str:
    lines = []
    if _shows_images(trajectory.conversation()):
        _warn_of_images()
    for message in lessons.removed(trajectory.conversation()):
        calls = [call.get("function") for call in message.get("tool_calls") or ()]
        lines.append(
            f"{message['role']}: {_short(_text(message) + json.dumps(calls) * bool(calls))}"
        )
    if len(lines) > _MESSAGES:
        lines[_MESSAGES // 2 : -_MESSAGES // 2] = ["[...]"]
    return "\n".join(lines)


def attempt(trajectory: Trajectory, rubric: str | None) -> str:
    return ATTEMPT.format(transcript(trajectory), feedback(trajectory, rubric))


def emitted_feedback(trajectory: Trajectory) -> list[str]:
    words = (span.attributes.get("feedback") for span in trajectory.spans if span.kind == "reward")
    return [str(each) for each in words if each]


def feedback(trajectory: Trajectory, rubric: str | None) -> str:
    rollout, words = trajectory.rollout, emitted_feedback(trajectory)
    if rollout.reward is None:
        last_line = (rollout.error or "").strip().rpartition("\n")[2]
        words.append(f"It failed ({rollout.reason}): {last_line}")
    elif not rubric:
        words.append(f"The reward is {return_of(rollout):g}.")
    elif (verdict := rollout.reward) != 0.5:
        words.append(f"A judge found it {'better' if verdict > 0.5 else 'worse'} than another.")
    said = _short(" ".join(words))
    return f"{said} What makes an attempt good: {rubric}".strip() if rubric else said


def example(trajectory: Trajectory, template: str) -> Example | None:
    """A few-shot example from the first call that used the template, if its reply is text."""
    for call in trajectory.calls:
        if _shows_images(call.attributes["messages"]):  # its reply would have no cause in the text
            continue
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
