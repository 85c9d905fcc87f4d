"""Parses a reply token by token, and streams only text that no later token can change.

Only the few undecided characters are parsed again, so each token costs the same.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers.decoders import DecodeStream

from agl.plugin import ChatRequest
from agl_renderer._template import Template
from agl_renderer._thinking import Thinking, ThinkingState

# DecodeStream reads all tokens again until they end in a whole character.
_MAX_UNDECODED = 64


class _UntilMarker:
    """Passes text through until the first marker, and holds back what may be the start of one."""

    def __init__(self, marks: Sequence[str], *, holds_space: bool) -> None:
        self.rest: str | None = None
        """The text after the marker. None until one is found."""
        self._marks, self._holds_space = marks, holds_space
        self._partial, self._space = "", []

    def add(self, text: str) -> str:
        if self.rest is not None:
            return ""
        text, marks = self._partial + text, self._marks
        starts = (mark[:n] for mark in marks for n in range(1, min(len(mark), len(text) + 1)))
        end = len(text) - max((len(each) for each in starts if text.endswith(each)), default=0)
        if marks and (found := re.search("|".join(map(re.escape, marks)), text)):
            end, self.rest = min(end, found.start()), text[found.end() :]
        text, self._partial = text[:end], text[end:]
        settled = text.rstrip() if self._holds_space else text
        if not settled:
            self._space.append(text)
            return ""
        before, self._space = "".join(self._space), [text[len(settled) :]]
        return before + settled


class ThinkingSplitter:
    """`Thinking.split`, token by token."""

    def __init__(self, thinking: Thinking | None, state: ThinkingState, tokenizer: Any) -> None:
        self._thinking = None if state == "off" else thinking
        self.is_answering = self._thinking is None
        self.is_exact = True
        """False once some tokens could not be decoded."""
        self._backend = tokenizer.backend_tokenizer
        self._decoder, self._undecoded = DecodeStream(skip_special_tokens=False), 0
        self._is_open, self._thoughts = state == "open", 0
        self._thought: _UntilMarker | None = None
        self._thought_has_begun = False
        self._partial, self._space = "", []

    def add(self, token: int) -> tuple[str, str]:
        """The new text of the thought, and of the answer."""
        text, gained = self._decode(token), ""
        while text and self._thinking and not self.is_answering:
            if not self._thought:
                text = self._before_thought(text, self._thinking)
                gained += "\n" * bool(self._thought and self._thoughts > 1)
                continue
            text = text if self._thought_has_begun else text.lstrip()
            self._thought_has_begun |= bool(text)
            gained += self._thought.add(text)
            if (text := self._thought.rest) is not None:
                self._thought = None
        return gained, text or ""

    def _before_thought(self, text: str, thinking: Thinking) -> str:
        """Buffers until it is clear whether a thought begins. Returns the text left to parse."""
        text, opener = self._partial + text, thinking.opener.strip()
        start, self._partial = text.lstrip(), ""
        if not self._thoughts:  # an answer that follows no thought keeps its white space
            self._space.append(text[: len(text) - len(start)])
        if opener.startswith(start) and opener != start:
            self._partial = start
            return ""
        if not (self._is_open or start.startswith(opener)):
            self.is_answering = True
            return "".join(self._space) + start
        self._thought = _UntilMarker([thinking.closer], holds_space=True)
        self._is_open, self._thought_has_begun, self._space = False, False, []
        self._thoughts += 1
        return start.removeprefix(opener)

    def _decode(self, token: int) -> str:
        try:
            text = self._decoder.step(self._backend, token)
            self._undecoded = 0 if text else self._undecoded + 1
        except Exception:  # it raises a bare Exception if a later byte changes earlier text
            text, self._undecoded = None, _MAX_UNDECODED
        if self._undecoded < _MAX_UNDECODED:
            return text or ""
        self._decoder, self._undecoded = DecodeStream(skip_special_tokens=False), 0
        self.is_exact = False
        return "\N{REPLACEMENT CHARACTER}"


class StreamParser:
    def __init__(
        self,
        request: ChatRequest,
        state: ThinkingState,
        template: Template,
        tokenizer: Any,
        special: Mapping[int, str],
        *,
        has_grammar: bool,
    ) -> None:
        thinking = template.thinking
        self._splitter = ThinkingSplitter(thinking, state, tokenizer)
        self._special = special
        self._answer_header = thinking.format.answer if thinking and state != "off" else ""
        self._opening: str | None = ""
        """The answer so far. None once it is clear whether it is content or a call."""
        self._may_call = bool(request.tools) and request.tool_choice != "none"
        # Streaming stops at any of these, since what follows may not be content.
        marks = list(request.stop)
        if self._may_call:
            marks += [each.start_marker for each in (template.calls, *template.other_calls)]
            marks += [each.format.around_calls[0] for each in template.other_calls]
        # A bare call has no marker: the answer starts with its JSON.
        self._bare_calls = self._may_call and (has_grammar or not template.calls.start_marker)
        self._marks = list(filter(None, marks))
        # Content beside a call is stripped, so trailing space is held back.
        self._content: _UntilMarker | None = _UntilMarker(self._marks, holds_space=self._may_call)

    def add(self, token: int) -> tuple[str, str]:
        """The new text of the thought, and of the content."""
        thought, answer = self._splitter.add(token)
        if not self._splitter.is_exact:
            return "", ""
        if (special := self._special.get(token)) and special not in self._marks:
            self._marks.append(special)
        if self._content and self._opening is not None:
            answer = self._first_content(self._opening + answer)
        return thought, self._content.add(answer) if self._content else ""

    def _first_content(self, answer: str) -> str:
        if self._answer_header.startswith(answer):
            self._opening = answer
            return ""
        content, self._opening = answer.removeprefix(self._answer_header), None
        may_be_call = self._bare_calls and content.startswith("{")
        may_lose_space = self._may_call and content[0].isspace()
        if may_be_call or may_lose_space or not answer.startswith(self._answer_header):
            self._content = None
        return content
