"""Edits `str.format` templates, and keeps their placeholders."""

import re
import string
from collections.abc import Sequence

from agl import UsageError

Example = tuple[str, str]
"""What the model was asked, and what it replied."""


def _pieces(template: str) -> list[tuple[str, str]]:
    """Each stretch of plain text, and the placeholder after it as it was written."""
    pieces, plain = [], ""
    try:
        for text, name, spec, conversion in string.Formatter().parse(template):
            plain += text
            if name is not None:
                extras = (f"!{conversion}" if conversion else "") + (f":{spec}" if spec else "")
                pieces.append((plain, f"{{{name}{extras}}}"))
                plain = ""
    except ValueError as error:
        raise UsageError(f"the prompt {template!r:.80} is no format string ({error})") from None
    return [*pieces, (plain, "")]


def placeholders(template: str) -> list[str]:
    return list(dict.fromkeys(field for _, field in _pieces(template) if field))


def escaped(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


def readable(template: str) -> str:
    """With single braces, for a model to read."""
    return "".join(text + field for text, field in _pieces(template))


def split(template: str) -> tuple[str, str]:
    """The instructions, and the frame: all from the first line that has a placeholder."""
    text, field = _pieces(template)[0]
    head = escaped(text[: text.rfind("\n") + 1] if field else text)
    return head, template[len(head) :]


def rewritten(text: str, original: str) -> str | None:
    """A model's text as a template with the original's placeholders. None if it lost some.

    Text that has none of them is taken for new instructions, above the original's frame.
    """
    fields, text = placeholders(original), text.strip()
    if not text:
        return None
    if not (kept := [field for field in fields if field in text]):
        frame = split(original)[1]
        return f"{escaped(text)}\n\n{frame}" if frame else escaped(text)
    if len(kept) < len(fields):
        return None
    parts = re.split(f"({'|'.join(map(re.escape, fields))})", text)
    return "".join(part if index % 2 else escaped(part) for index, part in enumerate(parts))


def filled_frame(template: str, message: str) -> str | None:
    """The frame as it stands in a message that was made from the template."""
    (opening, _), *rest = _pieces(template)
    if (start := message.find(opening)) < 0:
        return None
    end = start + len(opening)
    for index, (text, _) in enumerate(rest, 1):
        if index == len(rest) and not text.strip():
            end = len(message)
        elif (found := message.find(text, end)) >= 0:
            end = found + len(text)
        else:
            return None
    return message[start + len(readable(split(template)[0])) : end]


def with_examples(template: str, examples: Sequence[Example]) -> str:
    head, frame = split(template)
    if not examples:
        return template
    shown = []
    for asked, reply in examples:
        asked = asked.strip()
        shown.append(escaped(f"{asked}{' ' if asked.endswith(':') else chr(10)}{reply.strip()}"))
    return "\n\n".join(filter(None, (head.rstrip(), *shown, frame)))
