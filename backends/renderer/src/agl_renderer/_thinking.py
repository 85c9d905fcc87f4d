"""Splits a reply into its thought (the reasoning) and its answer."""

import re
from dataclasses import dataclass
from typing import Literal

from agl_renderer._arguments import skip_space
from agl_renderer._families import ChatFormat

ThinkingState = Literal["open", "optional", "off"]
"""At the start of a reply, a thought is already open, may be opened, or is ruled out."""


@dataclass(frozen=True)
class Thinking:
    format: ChatFormat

    @property
    def opener(self) -> str:
        return self.format.thinking[0]

    @property
    def closer(self) -> str:
        return self.format.thinking[1]

    def state_after(self, prompt: str) -> ThinkingState:
        if prompt.rstrip().endswith(self.opener.strip()):
            return "open"
        # In Harmony, the closer is just the next message's header, so a thought may still come.
        closed = prompt.rstrip().endswith(self.closer) and not self.format.answer
        return "off" if closed else "optional"

    def split(self, text: str, state: ThinkingState) -> tuple[str, str | None]:
        """The thought, and what follows it: None while the thought goes on."""
        thoughts, opener, inside, at = [], self.opener.strip(), state == "open", 0
        while inside or (state != "off" and text.startswith(opener, skip_space(text, at))):
            at = skip_space(text, at)
            at += len(opener) * text.startswith(opener, at)
            if (end := text.find(self.closer, at)) < 0:
                return "\n".join([*thoughts, text[at:].strip()]), None
            thoughts.append(text[at:end].strip())
            at, inside = skip_space(text, end + len(self.closer)), False
        return "\n".join(thoughts), text[at:]

    def without_empty_thought(self, text: str) -> str:
        """Strips an empty `<think></think>`, or half of one, from both ends of the text."""
        if self.format.answer:
            return text
        opener, closer = re.escape(self.opener.strip()), re.escape(self.closer)
        marks = rf"(?:{opener}\s*+(?:{closer})?|{closer})\s*+"
        return re.sub(rf"\A\s*{marks}|{marks}\Z", "", text)
