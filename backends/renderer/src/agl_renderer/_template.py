"""A model's chat template, whose syntax and limits are found by rendering probe messages."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import jinja2

from agl import UsageError
from agl.plugin import Message, RequestError
from agl_renderer import _images, _messages, _template_patches
from agl_renderer._calls import Call, CallSyntax, PatternCalls
from agl_renderer._families import known_formats
from agl_renderer._json_calls import HERMES, JsonCalls
from agl_renderer._messages import Tools
from agl_renderer._thinking import Thinking

_PROBE = Call("probe_tool", {"x": "probe_value"}, "probe0000")
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}}
_FUNCTION = {"name": _PROBE.name, "description": "probe_purpose", "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_QUESTION = {"role": "user", "content": "probe_question"}
_PARTS = [{"type": "text", "text": "probe_one"}, {"type": "image"}]
_WITH_IMAGE = {"role": "user", "content": [*_PARTS, {"type": "text", "text": "probe_two"}]}
_ANSWER = {"role": "assistant", "content": "probe_words"}
_RESULT = dict(role="tool", name=_PROBE.name, tool_call_id=_PROBE.id, content="probe_result")


def _calling(*values: str, id: str | None = _PROBE.id) -> Message:
    functions = [{"name": _PROBE.name, "arguments": {"x": value}} for value in values]
    calls = [{"id": id, "type": "function", "function": function} for function in functions]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _system(text: str) -> Message:
    return {"role": "system", "content": text}


class Template:
    def __init__(self, tokenizer: Any, end_ids: Collection[int]) -> None:
        if not tokenizer.chat_template:
            name = tokenizer.name_or_path
            raise UsageError(f"{name} has no chat template: choose a chat or instruct model")
        self._tokenizer = tokenizer
        self.source: str = tokenizer.get_chat_template(tools=_TOOLS)
        """With any patches. An exported model must carry this one."""
        self.is_patched = False
        self.added_tokens: dict[str, int] = tokenizer.get_added_vocab()
        self.end_tokens: dict[str, int] = {tokenizer.decode([id]): id for id in end_ids}
        if "probe_question" not in self._try([_QUESTION], True, []) and self._try([_WITH_IMAGE]):
            self.source, self.is_patched = _template_patches.TEXT_AS_PARTS + self.source, True
        formats = known_formats().values()
        used = (f for f in formats if any(mark.strip() in self.source for mark in f.thinking))
        self.thinking = next(map(Thinking, used), None)
        own_delimiters = self._find_delimiters()
        self._choose_syntax([PatternCalls(each) for each in formats])
        self._probe_features()
        self.turn_end = self._find_turn_end()
        self.delimiters = own_delimiters | self._find_delimiters()
        """The added tokens that begin or end a turn, or a tool's result."""

    def render(
        self,
        messages: list[Message],
        tools: Tools,
        variables: Mapping[str, Any],
        *,
        open_reply: bool = True,
        placeholder: str | None = None,
    ) -> str:
        """`messages` are normalised. The text has `placeholder` where each of their images goes."""
        messages = self.arranged(messages)
        if placeholder:
            messages = _images.for_template(
                messages,
                lambda message: message["role"] == "user" and self._takes_system,
                lambda: self._inline_image(placeholder),
            )
        if not self._takes_any_id:
            messages = list(map(_messages.with_plain_ids, messages))
        if not self._takes_content_with_calls:
            messages = list(map(_messages.with_content_in_thought, messages))
        if (key := self._thought_key) != "reasoning_content":
            messages = [
                {key if k == "reasoning_content" else k: v for k, v in message.items()}
                for message in messages
            ]
        if not self._takes_bare_tools:
            usual = {"description": "", "parameters": {"type": "object", "properties": {}}}
            tools = [t | {"function": t["function"] | (usual | t["function"])} for t in tools]
        try:
            return self._apply(messages, tools, variables, open_reply)
        except (jinja2.TemplateError, TypeError) as error:
            raise RequestError(f"the model's chat template refuses the messages: {error}") from None

    def arranged(self, messages: list[Message]) -> list[Message]:
        """Merges or splits messages where this template cannot take them as they are."""
        if not self._takes_many_systems:
            messages = _messages.with_one_system_message(messages)
        return messages if self.takes_parallel_calls else _messages.with_single_calls(messages)

    def _inline_image(self, placeholder: str) -> str:
        """The placeholder, with whatever the template writes around an image."""
        found = re.search("(?s)probe_one(.*)probe_two", self._try([_WITH_IMAGE], True, []))
        return found[1] if found and placeholder in found[1] else placeholder

    def reply_alone(self, reply: Message, tools: Tools) -> str:
        """A reply's content and calls as the template writes them, with no thought before them."""
        wordless = {key: value for key, value in reply.items() if key != "reasoning_content"}
        asked = self.render([_QUESTION], tools, {})
        return self._after(asked, self.render([_QUESTION, wordless], tools, {}, open_reply=False))

    def find_ends(self, text: str, start: int = 0) -> Iterator[re.Match[str]]:
        return re.compile("|".join(map(re.escape, self.end_tokens))).finditer(text, start)

    def _after(self, prompt: str, whole: str) -> str:
        trim = self.thinking.without_empty_thought if self.thinking else str
        shared = os.path.commonprefix([trim(prompt), whole])  # noqa: RUF071 (strings, not paths)
        return trim(whole.removeprefix(shared))

    def _choose_syntax(self, candidates: list[PatternCalls]) -> None:
        native = self._native_syntax(candidates)
        self.is_native = native is not None
        self.calls: CallSyntax = native or HERMES
        # DeepSeek's templates list no tools, yet the models may write calls in their own way.
        self.other_calls = [c for c in candidates if not native and c.start_marker in self.source]
        self.reply_ends = native.format.end_tokens if isinstance(native, PatternCalls) else ()
        known = self.added_tokens
        self.end_tokens |= {token: known[token] for token in self.reply_ends if token in known}
        ruled = self._try([_system("probe_rule"), _QUESTION], True, [])
        self._takes_system = "probe_rule" in ruled
        prelude = "" if native else _template_patches.HERMES_TOOLS
        prelude += "" if self._takes_system else _template_patches.SYSTEM_AS_USER
        self.source, self.is_patched = prelude + self.source, self.is_patched or bool(prelude)

    def _native_syntax(self, candidates: list[PatternCalls]) -> CallSyntax | None:
        asked = self._try([_QUESTION], True)
        called = self._try([_QUESTION, _calling("probe_value")])
        if "probe_purpose" not in asked:
            return None
        ending = self._try([_QUESTION, _ANSWER]).partition("probe_words")[2]
        written = self._after(asked, called).removesuffix(ending)
        end = next(self.find_ends(written), None)
        written = written[: end.start()] if end else written
        fitting = [each for each in candidates if _reads_probe(each, written)]
        exact = [each for each in fitting if each.opening(_PROBE.name, f"{_PROBE.id}") in written]
        if "probe_question" in written:
            return None
        return next(iter(exact or fitting), None) or JsonCalls.like(written, _PROBE)

    def _probe_features(self) -> None:
        rules = [_system("probe_one"), _system("probe_two"), _QUESTION, _ANSWER]
        shown = self._try([*rules, _system("probe_three"), _QUESTION], True, [])
        in_place = re.search("(?s)probe_one.*probe_two.*probe_words.*probe_three", shown)
        self._takes_many_systems = bool(in_place)
        two_calls = _calling("probe_one", "probe_two")
        self.takes_parallel_calls = "probe_two" in self._try([_QUESTION, two_calls])
        self._takes_any_id = bool(self._try([_QUESTION, _calling("x", id="call_1")]))
        keys = ("reasoning_content", "thinking", "reasoning")
        texts = {key: self._try([_QUESTION, _calling("x") | {key: "probe_idea"}]) for key in keys}
        self._thought_key = next((key for key in keys if "probe_idea" in texts[key]), keys[0])
        both = _calling("x") | _ANSWER | {self._thought_key: "probe_idea"}
        self._takes_content_with_calls = bool(self._try([_QUESTION, both]))
        bare = [{"type": "function", "function": {"name": _PROBE.name}}]
        self._takes_bare_tools = bool(self._try([_QUESTION], True, bare))

    def _find_turn_end(self) -> int | None:
        """Adds it to `end_tokens`: a chat model's config often lists only its base model's."""
        last, earlier = (
            self._try([_QUESTION, _ANSWER, *more], False, []).partition("probe_words")[2]
            for more in ([], [_QUESTION])
        )
        if self.end_tokens and (end := next(self.find_ends(earlier.split("probe_")[0]), None)):
            return self.end_tokens[end[0]]
        if not (marks := list(filter(last.lstrip().startswith, self._special_strings()))):
            return None
        mark = max(marks, key=len)
        return self.end_tokens.setdefault(mark, self.added_tokens[mark])

    def _special_strings(self) -> list[str]:
        """The added tokens that look like markup. Some tokenizers add words and line breaks too."""
        return [t for t in self.added_tokens if len(t) > 2 and re.search(r"[^\w\s▁]", t)]

    def _find_delimiters(self) -> set[str]:
        turns = [_system("x"), _QUESTION, _ANSWER, _QUESTION]
        written = "".join(self._try(each, True, []) for each in (turns, turns[1:]))
        written += self._try(turns[1:3], False, [])
        replies = [[_QUESTION, _calling("x")], [_QUESTION, _ANSWER]]
        results = [(self._try(each), self._try([*each, _RESULT], True)) for each in replies]
        found = {
            token
            for token in self._special_strings()
            if token in written
            or token in self.end_tokens
            or any(after.count(token) > before.count(token) for before, after in results if before)
        }
        # A prompt may quote <think> tags. Harmony's thinking markers do delimit messages.
        if self.thinking and not self.thinking.format.answer:
            return {each for each in found if each not in "".join(self.thinking.format.thinking)}
        return found

    def _try(self, messages: list[Message], open_reply: bool = False, tools: Tools = _TOOLS) -> str:
        """Empty if the template refuses."""
        try:
            return self._apply(messages, tools, {}, open_reply)
        except Exception:
            return ""

    def _apply(
        self, messages: list[Message], tools: Tools, variables: Mapping[str, Any], open_reply: bool
    ) -> str:
        return self._tokenizer.apply_chat_template(
            messages,
            tools or None,
            chat_template=self.source if self.is_patched else None,
            add_generation_prompt=open_reply,
            tokenize=False,
            **variables,
        )


def _reads_probe(syntax: CallSyntax, written: str) -> bool:
    try:
        return syntax.read(written, {_PROBE.name: _PARAMETERS})[1] == [_PROBE]
    except ValueError:
        return False
