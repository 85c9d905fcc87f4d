"""Applies a chat template, and reads sampled tokens back as a message."""

import bisect
import dataclasses
import functools
import itertools
import logging
from array import array
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from agl.plugin import ChatRequest, Choice, Message, RequestError
from agl_renderer import _extra_fields, _images
from agl_renderer._delimiters import Delimiters
from agl_renderer._json_calls import JsonCalls
from agl_renderer._messages import normalise
from agl_renderer._replies import Reply, read_reply
from agl_renderer._reply_cache import CachedReply, ReplyCache, history_keys
from agl_renderer._schemas import LARK, forces_call, reply_schema
from agl_renderer._streaming import StreamParser, ThinkingSplitter
from agl_renderer._template import Template
from agl_renderer._thinking import ThinkingState
from agl_renderer._vision import Vision

logger = logging.getLogger("agl")

# Llama 3 ends a call with the first, and its template writes the second.
_EQUIVALENT_ENDS = {("<|eom_id|>", "<|eot_id|>")}


@dataclass(frozen=True)
class Prompt:
    request: ChatRequest
    ids: list[int]
    escaped: str = field(repr=False)
    """Its text, with `Delimiters`' marker inside any delimiter that a user or a tool wrote."""
    schema: dict[str, Any] | None
    """The JSON schema or grammar that constrains the reply. See `structured_outputs`."""
    thought: ThinkingState = "off"
    images: list[str] = field(default_factory=list, repr=False)
    """The URL of each image that has placeholder tokens in `ids`, in order."""

    @property
    def text(self) -> str:
        return Delimiters.unescape(self.escaped)

    @property
    def may_think(self) -> bool:
        return self.thought != "off"


class Renderer:
    """Wraps a Hugging Face tokenizer. `end_ids` are the tokens that end a reply."""

    def __init__(self, tokenizer: Any, end_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self.vision: Vision | None = None
        self.text_only_reason = "this model takes only text"
        template = self._template = Template(tokenizer, end_ids)
        self.end_ids = {*end_ids, *template.end_tokens.values()}
        """The given ones, and those of the model's chat format."""
        self.turn_end = template.turn_end
        """The end token of a reply with no tool call."""
        self.chat_template = template.source if template.is_patched else tokenizer.chat_template
        """The template in use: the tokenizer's own, with any patches."""
        added = tokenizer.added_tokens_decoder
        self._special = {id: token.content for id, token in added.items() if token.special}
        self._delimiters = Delimiters(tokenizer, template.delimiters)
        self._reply_cache = ReplyCache()
        self._logged_hermes = False

    def render(self, request: ChatRequest) -> Prompt:
        _extra_fields.check(request)
        if request.extra.get("raw_prompt"):  # its author writes any special tokens
            text = request.messages[0]["content"]
            schema = reply_schema(request, self._template, "off")
            return Prompt(request, self._tokenizer.encode(text), text, schema)
        template, messages = self._template, [normalise(each) for each in request.messages]
        if request.tools and not template.is_native and not self._logged_hermes:
            self._logged_hermes = True
            logger.info("The chat template has no tools that AGL reads: using the Hermes format.")
        text, images = self._text(request, messages)
        ids = self._spliced(request, messages, text)
        if not (ids and self._placeholders_match(ids, images)):  # a reply may hold an image's token
            ids = self._encode(text)
            if not self._placeholders_match(ids, images):
                assert self.vision
                raise _placeholder_in_text(self._decode([self.vision.token]))
        thought = template.thinking.state_after(text) if template.thinking else "off"
        schema = reply_schema(request, template, thought)
        prompt = Prompt(request, ids, text, schema, thought, images)
        if forces_call(request) and (syntax := self._bare_json(prompt)):
            return dataclasses.replace(prompt, ids=ids + self._encode(syntax.opener))
        return prompt

    def ignored(self, prompt: Prompt) -> list[str]:
        """The fields of the request that have no effect."""
        held = prompt.schema is not None
        return _extra_fields.ignored(prompt.request, self._template.source, is_constrained=held)

    def stopped(self, prompt: Prompt, ids: Sequence[int]) -> bool:
        """Whether the reply ends with the last of these tokens."""
        if ids[-1] in self.end_ids:
            return True
        if not (stops := prompt.request.stop):
            return False
        # A token is at least one byte, so this tail holds any stop string that has just ended.
        tail = self._decode(ids[-max(len(stop.encode()) for stop in stops) - 1 :])
        if not any(stop in tail for stop in stops):
            return False
        return not prompt.may_think or self._has_stop(prompt, ids)

    def stop_checker(self, prompt: Prompt) -> Callable[[list[int]], bool]:
        """An incremental `stopped` for one reply, which does not parse a long thought again."""
        if not (prompt.request.stop and prompt.may_think):
            return functools.partial(self.stopped, prompt)
        splitter = ThinkingSplitter(self._template.thinking, prompt.thought, self._tokenizer)

        def stopped(ids: list[int]) -> bool:
            if not splitter.is_answering:
                splitter.add(ids[-1])
            return self.stopped(prompt, ids) if splitter.is_answering else ids[-1] in self.end_ids

        return stopped

    def stream_parser(self, prompt: Prompt) -> StreamParser:
        about = (prompt.request, prompt.thought, self._template, self._tokenizer, self._special)
        return StreamParser(*about, has_grammar=prompt.schema is not None)

    def length_until_stop(self, prompt: Prompt, ids: list[int]) -> int:
        """A server may run on past a stop string, and the agent never sees those tokens."""
        length = next((n for n in range(1, len(ids)) if ids[n - 1] in self.end_ids), len(ids))
        if not (prompt.request.stop and self._has_stop(prompt, ids[:length])):
            return length
        return bisect.bisect(range(length), False, key=lambda n: self._has_stop(prompt, ids[:n]))

    def encode(self, request: ChatRequest, reply: Message) -> tuple[list[int], list[int]]:
        """The tokens of a prompt, and of a reply that someone else wrote."""
        prompt, template, reply = self.render(request), self._template, normalise(reply)
        if request.extra.get("raw_prompt"):
            raise RequestError("a plain completion cannot be rewritten as another model's tokens")
        if len(reply.get("tool_calls", ())) > 1 and not template.takes_parallel_calls:
            raise RequestError("the reply makes several calls, and this model makes one at a time")
        if template.thinking:  # datasets often hold the thought in the content
            thought, content = template.thinking.split(reply["content"], "optional")
            if thought and content is not None:
                reply |= {"reasoning_content": thought, "content": content}
        ids = self._encode(self._reply_text(prompt, reply))
        if ends := [n for n, token in enumerate(ids, 1) if token in self.end_ids]:
            return prompt.ids, ids[: ends[-1]]
        if not template.reply_ends:
            raise RequestError(
                "the chat template ends a reply with no token that the model stops at"
            )
        return prompt.ids, ids + self._encode(template.reply_ends[-("tool_calls" in reply)])

    def parse(self, prompt: Prompt, ids: list[int], logprobs: list[float]) -> Choice:
        request, ended = prompt.request, ids[-1] in self.end_ids
        body = ids[:-1] if ended else ids
        if request.extra.get("raw_prompt"):
            return self._continuation(prompt, ids, logprobs)
        json_calls = self._bare_json(prompt)
        syntax = json_calls and dataclasses.replace(json_calls, opener="", closer="")
        text = self._decode(body)
        written = read_reply(text, request, self._template, prompt.thought, syntax)
        reply = written if written.unparsed else self._without_special_tokens(written, body)
        message = reply.message(request.messages)
        is_verbatim = not (json_calls and (reply.calls or forces_call(request)))
        if is_verbatim and reply == written and not (reply.stop or reply.is_thinking):
            history = [normalise(each) for each in (*request.messages, message)]
            key = history_keys(request.conversation, request.tools, history)[-1]
            seen, quoted = array("i", prompt.ids + ids), len([*self._template.find_ends(text)])
            cached = CachedReply(prompt.escaped, prompt.thought, reply, seen, ended, quoted)
            self._reply_cache.put(key, cached)
        finish = "length" if not (ended or reply.stop) else "tool_calls" if reply.calls else "stop"
        thinking = self._thinking_tokens(body) if reply.thought else 0
        entries = None
        if request.extra.get("logprobs"):
            entries = list(map(self._logprob_entry, body[thinking:], logprobs[thinking:]))
        return Choice(message, finish, ids, logprobs, entries, reply.stop, thinking, reply.unparsed)

    def _continuation(self, prompt: Prompt, ids: list[int], logprobs: list[float]) -> Choice:
        ended, context = ids[-1] in self.end_ids, prompt.ids[-8:]
        body = ids[:-1] if ended else ids
        # Decoded alone, a SentencePiece token would lose the space before it.
        text = self._decode(context + body)[len(self._decode(context)) :]
        stop = min((s for s in prompt.request.stop if s in text), key=text.index, default=None)
        message = {"role": "assistant", "content": text.partition(stop)[0] if stop else text}
        wanted = prompt.request.extra.get("logprobs")
        entries = list(map(self._logprob_entry, body, logprobs)) if wanted else None
        return Choice(message, "stop" if ended or stop else "length", ids, logprobs, entries, stop)

    def _text(
        self, request: ChatRequest, messages: list[Message], *, open_reply: bool = True
    ) -> tuple[str, list[str]]:
        """The prompt's text, with images expanded to their placeholders, and the images' URLs."""
        template, vision = self._template, self.vision
        variables = _extra_fields.template_variables(request.extra)
        messages = list(map(self._delimiters.escape, messages))
        render = functools.partial(template.render, messages, request.tools, variables)
        if not (images := _images.urls_in(request.messages)):
            return render(open_reply=open_reply), []
        if not vision:
            problem = f"a message holds an image (image_url), and {self.text_only_reason}"
            raise RequestError(problem, "unsupported_content")
        contents = [message["content"] for message in template.arranged(messages)]
        if any(vision.placeholder in content for content in contents):
            raise _placeholder_in_text(vision.placeholder)
        marks = _images.MARK.findall
        if marks("".join(contents)) != marks("".join(each["content"] for each in messages)):
            problem = "this model takes one call at a time, so its images would change places"
            raise RequestError(f"{problem}: put each result right after its call")
        text = render(open_reply=open_reply, placeholder=vision.placeholder)
        first, *rest = text.split(vision.placeholder)
        if len(rest) != len(images):
            problem = f"the model's chat template shows {len(rest)} of the {len(images)} images"
            raise RequestError(f"{problem}: put them in a user's message", "unsupported_content")
        pairs = zip(images, rest, strict=True)
        return first + "".join(vision.expansion(url).text + after for url, after in pairs), images

    def _placeholders_match(self, ids: list[int], images: list[str]) -> bool:
        if not (vision := self.vision):
            return True
        return ids.count(vision.token) == sum(vision.expansion(url).slots for url in images)

    def _bare_json(self, prompt: Prompt) -> JsonCalls | None:
        """The call syntax, if a JSON schema constrains the reply and so rules out its tags."""
        calls, is_json = self._template.calls, prompt.schema and LARK not in prompt.schema
        return calls if is_json and isinstance(calls, JsonCalls) else None

    def _spliced(self, request: ChatRequest, messages: list[Message], text: str) -> list[int]:
        """The prompt's ids, reusing those of the latest cached reply. Empty if there is none."""
        template = self._template
        for key in reversed(history_keys(request.conversation, request.tools, messages)):
            cached = self._reply_cache.get(key)
            if cached is None or not text.startswith(cached.prompt_text):
                continue
            ends = template.find_ends(text, len(cached.prompt_text))
            if not (end := next(itertools.islice(ends, cached.quoted_end_tokens, None), None)):
                continue
            # If the template drops an earlier thought, follow it, as a deployed model would.
            shown = text[len(cached.prompt_text) : end.start()]
            asked = dataclasses.replace(request, stop=[], tool_choice="auto")
            if not cached.reply.matches(read_reply(shown, asked, template, cached.thought)):
                continue
            ids, rest = cached.ids.tolist(), self._encode(text[end.start() :])
            if cached.ended and (self._decode(ids[-1:]), end[0]) in _EQUIVALENT_ENDS:
                return ids + rest[1:]
            return ids[: -1 if cached.ended else None] + rest
        return []

    def _reply_text(self, prompt: Prompt, reply: Message) -> str:
        """The reply's text, as the model would have to write it after this prompt."""
        request, template, thinking = prompt.request, self._template, self._template.thinking
        if _images.MARK.search(reply["content"]):
            raise RequestError("the reply holds an image, and the model writes only text")
        whole, _ = self._text(request, [*map(normalise, request.messages), reply], open_reply=False)
        text = whole.removeprefix(prompt.escaped)
        thought = reply.get("reasoning_content", "") if prompt.may_think else ""
        lost = False
        if thinking and prompt.may_think:
            lost = thought.strip() not in text or thinking.split(text, prompt.thought)[1] is None
        if text != whole and not lost:
            return text
        # The template writes a past turn differently from a new one.
        text = template.reply_alone(reply, request.tools)
        if not (thinking and (thought or prompt.thought == "open")):
            return text
        opener = "" if prompt.thought == "open" else thinking.opener
        return f"{opener}{thought}\n{thinking.closer}{text}" if thought else thinking.closer + text

    def _has_stop(self, prompt: Prompt, ids: Sequence[int]) -> bool:
        text, thinking = self._decode(ids), self._template.thinking
        if thinking and prompt.may_think:
            may_be_opening = thinking.opener.startswith(text.lstrip())
            text = "" if may_be_opening else thinking.split(text, prompt.thought)[1] or ""
        return any(stop in text for stop in prompt.request.stop)

    def _thinking_tokens(self, ids: list[int]) -> int:
        closer = self._template.thinking.closer if self._template.thinking else ""
        return bisect.bisect(range(len(ids)), False, key=lambda n: closer in self._decode(ids[:n]))

    def _without_special_tokens(self, reply: Reply, ids: list[int]) -> Reply:
        content = reply.content
        for id in self._special.keys() & ids:
            content = content.replace(self._special[id], "")
        return dataclasses.replace(reply, content=content)

    def _logprob_entry(self, id: int, logprob: float) -> dict[str, Any]:
        token = self._decode([id])
        return {"token": token, "logprob": logprob, "bytes": [*token.encode()], "top_logprobs": []}

    def _encode(self, text: str) -> list[int]:
        return self._delimiters.encode(text)

    def _decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)


def _placeholder_in_text(token: str) -> RequestError:
    problem = f"a message's text holds {token!r}, which this model keeps for an image's place"
    return RequestError(f"{problem}: take it out, and send images as parts", "invalid_image")
