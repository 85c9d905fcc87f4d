"""Tells a reply's thought from its answer."""

import re
from dataclasses import dataclass
from typing import Literal

from agl_renderer._arguments import after_space
from agl_renderer._families import ChatFormat

State = Literal["open", "optional", "off"]
"""Where a reply starts: inside a thought, free to begin one, or past any."""


@dataclass(frozen=True)
class Thinking:
    format: ChatFormat

    @property
    def opener(self) -> str:
        return self.format.thinking[0]

    @property
    def closer(self) -> str:
        return self.format.thinking[1]

    def state_after(self, prompt: str) -> State:
        if prompt.rstrip().endswith(self.opener.strip()):
            return "open"
        # Where an answer has a mark of its own, the closer is only the next message's header.
        closed = prompt.rstrip().endswith(self.closer) and not self.format.answer
        return "off" if closed else "optional"

    def split(self, text: str, state: State) -> tuple[str, str | None]:
        """The thought, and what follows it: None while the thought goes on."""
        thoughts, opener, inside, at = [], self.opener.strip(), state == "open", 0
        while inside or (state != "off" and text.startswith(opener, after_space(text, at))):
            at = after_space(text, at)
            at += len(opener) * text.startswith(opener, at)
            if (end := text.find(self.closer, at)) < 0:
                return "\n".join([*thoughts, text[at:].strip()]), None
            thoughts.append(text[at:end].strip())
            at, inside = after_space(text, end + len(self.closer)), False
        return "\n".join(thoughts), text[at:]

    def without_empty_thought(self, text: str) -> str:
        """A template's own marks at the end of a prompt, or the start of a reply, removed."""
        if self.format.answer:
            return text
        opener, closer = re.escape(self.opener.strip()), re.escape(self.closer)
        marks = rf"(?:{opener}\s*+(?:{closer})?|{closer})\s*+"
        return re.sub(rf"\A\s*{marks}|{marks}\Z", "", text)
