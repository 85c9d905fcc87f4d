"""Follows a reply token by token, and gives out what no later token can take back."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers.decoders import DecodeStream

from agl.plugin import ChatRequest
from agl_renderer._template import Template
from agl_renderer._thinking import State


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
        self._state: State = state
        self._thinking = template.thinking
        self._backend = tokenizer.backend_tokenizer
        self._decoder = DecodeStream(skip_special_tokens=False)
        self._special = special
        self._text = ""
        self._given = (0, 0)
        self._may_call = bool(request.tools) and request.tool_choice != "none"
        # From any of these on, the words may turn out to be something else.
        self._marks = list(request.stop)
        if self._may_call:
            self._marks += [each.mark for each in (template.calls, *template.other_calls)]
            self._marks += [each.format.around_calls[0] for each in template.other_calls]
        # Such a call has no mark: it is JSON, from the start.
        self._bare_calls = self._may_call and (has_grammar or not template.calls.mark)
        self._marks = list(filter(None, self._marks))

    def add(self, token: int) -> tuple[str, str]:
        """What the thought and the words have gained."""
        self._text += self._decoder.step(self._backend, token) or ""
        thought, words = self._settled(self._special.get(token))
        gained = thought[self._given[0] :], words[self._given[1] :]
        self._given = max(len(thought), self._given[0]), max(len(words), self._given[1])
        return gained

    def _settled(self, special: str | None) -> tuple[str, str]:
        thought, words, thinking = "", self._text, self._thinking
        if thinking and self._state != "off":
            if thinking.opener.startswith(words.lstrip()):
                return "", ""
            thought, words = thinking.split(words, self._state)
            if words is None:
                return _before(thought, [thinking.closer]).rstrip(), ""
            if thinking.opener.startswith(words) or not words.startswith(thinking.format.answer):
                return thought, ""
            words = words.removeprefix(thinking.format.answer)
        if special and special in words:
            self._marks.append(special)
        if not self._may_call:
            return thought, _before(words, self._marks)
        if words[:1].isspace() or (self._bare_calls and words.startswith("{")):
            return thought, ""  # beside calls, the words lose the space around them
        return thought, _before(words, self._marks).rstrip()


def _before(text: str, marks: Sequence[str]) -> str:
    """Up to the first mark, or to what may be the start of one."""
    starts = (mark[:n] for mark in marks for n in range(1, len(mark)))
    end = len(text) - max((len(each) for each in starts if text.endswith(each)), default=0)
    found = re.search("|".join(map(re.escape, marks)), text) if marks else None
    return text[: min(end, found.start()) if found else end]
