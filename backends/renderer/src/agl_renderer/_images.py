"""Images in normalised messages. The content is one string, with a marker for each image."""

import re
import secrets
from collections.abc import Callable
from typing import Any

from agl.plugin import Message
from agl_renderer._vision import Vision

# No agent can write one by accident, or on purpose.
_SECRET = secrets.token_hex(8)
MARK = re.compile(rf"<{_SECRET}:([0-9a-f]{{64}})>")


def image_of(part: dict[str, Any]) -> dict[str, Any]:
    given = part.get("image_url")
    image = given if isinstance(given, dict) else {"url": given}
    return image | {"url": image.get("url") if isinstance(image.get("url"), str) else ""}


def images_in(messages: list[Message]) -> list[dict[str, Any]]:
    lists = (each["content"] for each in messages if isinstance(each.get("content"), list))
    return [image_of(part) for parts in lists for part in parts if part["type"] == "image_url"]


def urls_in(messages: list[Message]) -> list[str]:
    return [image["url"] for image in images_in(messages)]


def mark(url: str) -> str:
    return f"<{_SECRET}:{Vision.digest_of(url)}>"


def as_parts(message: Message) -> Message:
    """In the form that transformers' templates take."""
    pieces = enumerate(MARK.split(message["content"]))
    parts = [{"type": "image"} if n % 2 else {"type": "text", "text": t} for n, t in pieces if t]
    return message | {"content": parts}


def for_template(
    messages: list[Message], takes_parts: Callable[[Message], bool], inline: Callable[[], str]
) -> list[Message]:
    """Where a template takes only a string, as for most tool results, `inline()` is the image."""

    def converted(message: Message) -> Message:
        if not MARK.search(message["content"]):
            return message
        if takes_parts(message):
            return as_parts(message)
        return message | {"content": MARK.sub(lambda _: inline(), message["content"])}

    return list(map(converted, messages))
