"""Applies a chat template, and reads sampled tokens back as a message."""

import dataclasses
import logging
from array import array
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2

from agl import UsageError
from agl.plugin import ChatRequest, Choice, RequestError
from agl_renderer._messages import Message, normalise
from agl_renderer._schemas import forces_call, reply_schema
from agl_renderer._tools import HERMES, Tools, as_hermes, learn_format
from agl_renderer._turns import Turn, Turns, history_keys

logger = logging.getLogger("agl")

_MARK = "\ue000reply\ue000"


@dataclass(frozen=True)
class Prompt:
    request: ChatRequest
    ids: list[int]
    text: str
    schema: dict[str, Any] | None
    """The JSON schema that the sampler must hold the reply to."""
    may_think: bool = False


class Renderer:
    """Wraps a Hugging Face tokenizer. `end_ids` are the tokens that end a reply."""

    def __init__(self, tokenizer: Any, end_ids: Collection[int]) -> None:
        if not tokenizer.chat_template:
            name = tokenizer.name_or_path
            raise UsageError(f"{name} has no chat template: choose a chat or instruct model")
        self._tokenizer = tokenizer
        self._end_ids = end_ids
        self._native = learn_format(self._template)
        self._format = self._native or HERMES
        self._turns = Turns()
        self._told_of_hermes = False
        try:
            probe = [{"role": "system", "content": _MARK}, {"role": "user", "content": "?"}]
            self._takes_system = _MARK in self._template(probe, [], True)
        except jinja2.TemplateError:
            self._takes_system = False

    def render(self, request: ChatRequest) -> Prompt:
        messages = [normalise(message) for message in request.messages]
        if request.tools and not self._native and not self._told_of_hermes:
            self._told_of_hermes = True
            logger.info("The chat template writes no JSON tool calls: using the Hermes format.")
        try:
            text = self._text(messages, request.tools)
            ids = self._spliced(request, messages, text) or self._encode(text)
        except (jinja2.TemplateError, TypeError) as error:
            raise RequestError(f"the model's chat template refuses the messages: {error}") from None
        if forces_call(request):
            ids += self._encode(self._format.opener)
        return Prompt(request, ids, text, reply_schema(request, self._format.arguments_key))

    def stopped(self, prompt: Prompt, ids: Sequence[int]) -> bool:
        """Whether the reply ends with the last of these tokens."""
        if ids[-1] in self._end_ids:
            return True
        if not (stops := prompt.request.stop):
            return False
        # A token is a byte at least, so this many hold any stop string that has just appeared.
        tail = self._decode(ids[-max(len(stop.encode()) for stop in stops) - 1 :])
        return any(stop in tail for stop in stops)

    def length_until_stop(self, prompt: Prompt, ids: list[int]) -> int:
        """A server may run on past a stop string, and the agent never sees those tokens."""
        ends = (n for n in range(1, len(ids)) if ids[n - 1] in self._end_ids)
        length = next(ends, len(ids))
        if any(stop in self._decode(ids[:length]) for stop in prompt.request.stop):
            return next((n for n in range(1, length) if self.stopped(prompt, ids[:n])), length)
        return length

    def encode(self, request: ChatRequest, reply: Message) -> tuple[list[int], list[int]]:
        """The tokens of a prompt, and of a reply that someone else wrote."""
        prompt = self.render(request)
        messages = [normalise(message) for message in (*request.messages, reply)]
        try:
            whole = self._text(messages, request.tools, open_reply=False)
        except (jinja2.TemplateError, TypeError) as error:
            raise RequestError(f"the model's chat template refuses the reply: {error}") from None
        ids = self._encode(whole.removeprefix(prompt.text))
        ends = [n for n, token in enumerate(ids, 1) if token in self._end_ids]
        if not (whole.startswith(prompt.text) and ends):
            raise RequestError("the chat template writes a finished reply unlike a sampled one")
        return prompt.ids, ids[: ends[-1]]

    def parse(self, prompt: Prompt, ids: list[int], logprobs: list[float]) -> Choice:
        request, ended = prompt.request, ids[-1] in self._end_ids
        body = ids[:-1] if ended else ids
        written = self._decode(body)
        text = _until(written, request.stop)
        words, calls = "", []
        if request.tools and request.tool_choice != "none":
            bare = dataclasses.replace(self._format, opener="", closer="")
            words, calls = (bare if prompt.schema else self._format).parse(text)
            offered = {tool["function"]["name"] for tool in request.tools}
            unmarked = prompt.schema or not self._format.opener
            if unmarked and any(call["function"]["name"] not in offered for call in calls):
                calls = []  # plain JSON that happens to look like a call
        if calls:
            message = {"role": "assistant", "content": words or None, "tool_calls": calls}
            faithful = text == written and not prompt.schema
        else:
            content = _until(self._decode(body, skip_special_tokens=True), request.stop)
            message = {"role": "assistant", "content": content}
            faithful = content == written and not forces_call(request)
        if faithful:  # the agent sees all that these tokens say
            history = [normalise(each) for each in (*request.messages, message)]
            key = history_keys(request.conversation, request.tools, history)[-1]
            end_text = self._decode(ids[-1:]) if ended else ""
            self._turns.put(key, Turn(prompt.text, array("i", prompt.ids + ids), end_text))
        if not ended and text == written:
            return Choice(message, "length", ids, logprobs)
        return Choice(message, "tool_calls" if calls else "stop", ids, logprobs)

    def _spliced(
        self, request: ChatRequest, messages: list[Message], text: str
    ) -> list[int] | None:
        """The sampled tokens of the latest reply that is repeated, and then what follows it."""
        keys = history_keys(request.conversation, request.tools, messages)
        for index in reversed(range(len(messages))):
            turn = self._turns.get(keys[index])
            if turn is None or not text.startswith(turn.prompt_text):
                continue
            marked = [
                *messages[:index],
                {"role": "assistant", "content": _MARK},
                *messages[index + 1 :],
            ]
            try:
                _, found, after = self._text(marked, request.tools).rpartition(_MARK)
            except jinja2.TemplateError:
                continue
            if not (found and text.endswith(after) and after.lstrip().startswith(turn.end_text)):
                continue
            # A template may drop earlier reasoning. The model must see what it would in service.
            if (
                messages[index]["content"].strip()
                in text[len(turn.prompt_text) : -len(after) or None]
            ):
                rest = after.split(turn.end_text, 1)[1] if turn.end_text else after
                return [*turn.ids, *self._encode(rest)]
        return None

    def _text(self, messages: list[Message], tools: Tools, *, open_reply: bool = True) -> str:
        if not self._native:
            messages, tools = as_hermes(messages, tools), []
        if not self._takes_system and [m["role"] for m in messages[:2]] == ["system", "user"]:
            system, user, *rest = messages
            messages = [user | {"content": f"{system['content']}\n\n{user['content']}"}, *rest]
        return self._template(messages, tools, open_reply)

    def _template(self, messages: list[Message], tools: Tools, add_generation_prompt: bool) -> str:
        return self._tokenizer.apply_chat_template(
            messages, tools or None, add_generation_prompt=add_generation_prompt, tokenize=False
        )

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return self._tokenizer.decode(
            ids, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
        )


def _until(text: str, stops: Sequence[str]) -> str:
    return text[: min((text.index(stop) for stop in stops if stop in text), default=None)]
