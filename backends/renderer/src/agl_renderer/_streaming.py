"""Follows a reply token by token, and gives out what no later token can take back.

Only the few characters that are still in doubt are read again, so each token costs the same.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers.decoders import DecodeStream

from agl.plugin import ChatRequest
from agl_renderer._template import Template
from agl_renderer._thinking import State, Thinking

# DecodeStream reads all tokens again until they end in a whole character.
_MOST_UNDECODED = 64


class _Cutter:
    """Passes text on up to the first mark, and holds back what may be the start of one."""

    def __init__(self, marks: Sequence[str], *, holds_space: bool) -> None:
        self.rest: str | None = None
        """What followed the mark, once there was one."""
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


class Splitter:
    """`Thinking.split`, token by token."""

    def __init__(self, thinking: Thinking | None, state: State, tokenizer: Any) -> None:
        self._thinking = None if state == "off" else thinking
        self.is_answering = self._thinking is None
        self.is_exact = True
        """False once some tokens could not be decoded."""
        self._backend = tokenizer.backend_tokenizer
        self._decoder, self._undecoded = DecodeStream(skip_special_tokens=False), 0
        self._is_open, self._thoughts = state == "open", 0
        self._thought: _Cutter | None = None
        self._thought_has_begun = False
        self._partial, self._space = "", []

    def add(self, token: int) -> tuple[str, str]:
        """What the thought and the answer have gained."""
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
        """Waits until it is clear whether one begins. Returns the text that is left to read."""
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
        self._thought = _Cutter([thinking.closer], holds_space=True)
        self._is_open, self._thought_has_begun, self._space = False, False, []
        self._thoughts += 1
        return start.removeprefix(opener)

    def _decode(self, token: int) -> str:
        try:
            text = self._decoder.step(self._backend, token)
            self._undecoded = 0 if text else self._undecoded + 1
        except Exception:  # its only kind: a later byte has changed what it gave out
            text, self._undecoded = None, _MOST_UNDECODED
        if self._undecoded < _MOST_UNDECODED:
            return text or ""
        self._decoder, self._undecoded = DecodeStream(skip_special_tokens=False), 0
        self.is_exact = False
        return "\N{REPLACEMENT CHARACTER}"


class Follower:
    def __init__(
        self,
        request: ChatRequest,
        state: State,
        template: Template,
        tokenizer: Any,
        special: Mapping[int, str],
        *,
        has_grammar: bool,
    ) -> None:
        thinking = template.thinking
        self._splitter = Splitter(thinking, state, tokenizer)
        self._special = special
        self._answer_mark = thinking.format.answer if thinking and state != "off" else ""
        self._opening: str | None = ""
        """The answer so far, until it is known to be words."""
        self._may_call = bool(request.tools) and request.tool_choice != "none"
        # From any of these on, the words may turn out to be something else.
        marks = list(request.stop)
        if self._may_call:
            marks += [each.mark for each in (template.calls, *template.other_calls)]
            marks += [each.format.around_calls[0] for each in template.other_calls]
        # Such a call has no mark: it is JSON, from the start.
        self._bare_calls = self._may_call and (has_grammar or not template.calls.mark)
        self._marks = list(filter(None, marks))
        # Beside calls, the words lose the space around them.
        self._words: _Cutter | None = _Cutter(self._marks, holds_space=self._may_call)

    def add(self, token: int) -> tuple[str, str]:
        """What the thought and the words have gained."""
        thought, answer = self._splitter.add(token)
        if not self._splitter.is_exact:
            return "", ""
        if (special := self._special.get(token)) and special not in self._marks:
            self._marks.append(special)
        if self._words and self._opening is not None:
            answer = self._first_words(self._opening + answer)
        return thought, self._words.add(answer) if self._words else ""

    def _first_words(self, answer: str) -> str:
        if self._answer_mark.startswith(answer):
            self._opening = answer
            return ""
        words, self._opening = answer.removeprefix(self._answer_mark), None
        may_be_call = self._bare_calls and words.startswith("{")
        may_lose_space = self._may_call and words[0].isspace()
        if may_be_call or may_lose_space or not answer.startswith(self._answer_mark):
            self._words = None
        return words
