"""A reply as each API's server-sent events. `skeleton` is that API's reply with nothing in it."""

import itertools
import json
from collections.abc import Iterator
from typing import Any, Protocol

from agl._contracts.chat import Delta
from agl._contracts.errors import RequestError
from agl._gateway import chat, gemini, messages
from agl._gateway.api import Json, ParsedRequest, drop_none


class Events(Protocol):
    def __init__(self, parsed: ParsedRequest, skeleton: Json) -> None: ...

    def begin(self) -> Iterator[str]: ...

    def add(self, delta: Delta) -> Iterator[str]: ...

    def end(self, whole: Json) -> Iterator[str]:
        """The rest of the reply: `add` has already sent its reasoning and its text."""
        ...

    def fail(self, refusal: RequestError) -> str: ...


def _sse(kind: str, **fields: Any) -> str:
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n"


def _data(body: Json) -> str:
    return f"data: {json.dumps(body)}\n\n"


class ChatEvents:
    def __init__(self, parsed: ParsedRequest, skeleton: Json) -> None:
        self._parsed = parsed
        self._head = {key: skeleton[key] for key in ("id", "created", "model")}

    def begin(self) -> Iterator[str]:
        for index in range(self._parsed.request.n):
            yield self._choice(index, {"role": "assistant"})

    def add(self, delta: Delta) -> Iterator[str]:
        thought, words = delta.thought or None, delta.words or None
        yield self._choice(
            delta.choice, drop_none(reasoning_content=thought, reasoning=thought, content=words)
        )

    def end(self, whole: Json) -> Iterator[str]:
        for choice in whole["choices"]:
            index, message = choice["index"], choice["message"]
            sent = ("role", "reasoning_content", "reasoning", "tool_calls")
            rest = {
                k: v for k, v in message.items() if k not in sent and not (k == "content" and v)
            }
            if rest or choice["logprobs"]:
                yield self._choice(index, rest, logprobs=choice["logprobs"])
            for place, call in enumerate(message.get("tool_calls") or ()):
                yield self._choice(index, {"tool_calls": [{**call, "index": place}]})
            yield self._choice(index, {}, finish_reason=choice["finish_reason"])
        if self._parsed.fields["stream_options"]["include_usage"]:
            yield self._chunk([], usage=whole["usage"])
        yield "data: [DONE]\n\n"

    def fail(self, refusal: RequestError) -> str:
        return _data(chat.error(refusal))

    def _choice(self, index: int, delta: Json, **more: Any) -> str:
        return self._chunk([{"index": index, "delta": delta, "finish_reason": None} | more])

    def _chunk(self, choices: list[Json], **more: Any) -> str:
        return _data({**self._head, "object": "chat.completion.chunk", "choices": choices, **more})


class CompletionsEvents(ChatEvents):
    """The text comes whole, at the end: the engines' deltas are trimmed as a chat reply is."""

    def begin(self) -> Iterator[str]:
        return iter(())

    def add(self, delta: Delta) -> Iterator[str]:
        return iter(())

    def end(self, whole: Json) -> Iterator[str]:
        for choice in whole["choices"]:
            yield _data(whole | {"choices": [choice], "usage": None})
        if self._parsed.fields["stream_options"]["include_usage"]:
            yield _data(whole | {"choices": []})
        yield "data: [DONE]\n\n"


class GeminiEvents:
    def __init__(self, parsed: ParsedRequest, skeleton: Json) -> None:
        self._parsed = parsed
        self._head = {key: skeleton[key] for key in ("responseId", "modelVersion")}

    def begin(self) -> Iterator[str]:
        return iter(())

    def add(self, delta: Delta) -> Iterator[str]:
        if parts := gemini.text_parts(self._parsed, delta.thought, delta.words):
            candidate = {"index": delta.choice, "content": {"role": "model", "parts": parts}}
            yield _data(self._head | {"candidates": [candidate]})

    def end(self, whole: Json) -> Iterator[str]:
        for content in (candidate["content"] for candidate in whole["candidates"]):
            content["parts"] = [p for p in content["parts"] if "text" not in p] or [{"text": ""}]
        yield _data(whole)

    def fail(self, refusal: RequestError) -> str:
        return _data(gemini.error(refusal))


class MessagesEvents:
    def __init__(self, parsed: ParsedRequest, skeleton: Json) -> None:
        self._shows_thinking = messages.shows_thinking(parsed)
        self._skeleton = skeleton
        self._begun: list[str] = []
        """The type of each block so far. The last is open."""

    def begin(self) -> Iterator[str]:
        yield _sse("message_start", message=self._skeleton | {"content": [], "stop_reason": None})

    def add(self, delta: Delta) -> Iterator[str]:
        for kind, text in (
            ("thinking", delta.thought * self._shows_thinking),
            ("text", delta.words),
        ):
            if text:
                if kind not in self._begun:
                    signature = {"signature": ""} if kind == "thinking" else {}
                    yield from self._open({"type": kind, kind: "", **signature})
                yield self._delta({"type": f"{kind}_delta", kind: text})

    def end(self, whole: Json) -> Iterator[str]:
        for block in whole["content"][len(self._begun) :]:
            if block["type"] == "text":
                yield from self._open(block | {"text": ""})
                yield self._delta({"type": "text_delta", "text": block["text"]})
            else:
                yield from self._open(block | {"input": {}})
                yield self._delta(
                    {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
                )
        yield from self._close()
        ending = {key: whole[key] for key in ("stop_reason", "stop_sequence")}
        yield _sse("message_delta", delta=ending, usage=whole["usage"])
        yield _sse("message_stop")

    def fail(self, refusal: RequestError) -> str:
        return _sse("error", error=messages.error(refusal)["error"])

    def _open(self, block: Json) -> Iterator[str]:
        yield from self._close()
        yield _sse("content_block_start", index=len(self._begun), content_block=block)
        self._begun.append(block["type"])

    def _close(self) -> Iterator[str]:
        if self._begun[-1:] == ["thinking"]:
            signature = self._skeleton["id"].removeprefix("msg_")
            yield self._delta({"type": "signature_delta", "signature": signature})
        if self._begun:
            yield _sse("content_block_stop", index=len(self._begun) - 1)

    def _delta(self, delta: Json) -> str:
        return _sse("content_block_delta", index=len(self._begun) - 1, delta=delta)


class ResponsesEvents:
    def __init__(self, parsed: ParsedRequest, skeleton: Json) -> None:
        self._skeleton = skeleton
        self._call_id = skeleton["id"].removeprefix("resp_")
        self._numbers = itertools.count()
        self._begun: dict[str, Json] = {}
        """The id and indices of each item that has begun, by its type."""

    def begin(self) -> Iterator[str]:
        unknown = {"output": [], "usage": None, "incomplete_details": None}
        for kind in ("created", "in_progress"):
            yield self._event(kind, response=self._skeleton | unknown | {"status": "in_progress"})

    def add(self, delta: Delta) -> Iterator[str]:
        if delta.thought:
            yield from self._open({"type": "reasoning", "id": f"rs_{self._call_id}", "summary": []})
            yield self._event(
                "reasoning_text.delta", **self._begun["reasoning"], delta=delta.thought
            )
        if delta.words:
            yield from self._open(self._skeleton["output"][0])
            at = self._begun["message"]
            yield self._event("output_text.delta", **at, delta=delta.words, logprobs=[])

    def end(self, whole: Json) -> Iterator[str]:
        for index, item in enumerate(whole["output"]):
            if item["type"] == "function_call":
                at, written = {"item_id": item["id"], "output_index": index}, item["arguments"]
                opened = item | {"arguments": "", "status": "in_progress"}
                yield self._event("output_item.added", output_index=index, item=opened)
                yield self._event("function_call_arguments.delta", **at, delta=written)
                yield self._event(
                    "function_call_arguments.done", **at, name=item["name"], arguments=written
                )
            elif item["type"] == "custom_tool_call":
                at, written = {"item_id": item["id"], "output_index": index}, item["input"]
                opened = item | {"input": "", "status": "in_progress"}
                yield self._event("output_item.added", output_index=index, item=opened)
                yield self._event("custom_tool_call_input.delta", **at, delta=written)
                yield self._event("custom_tool_call_input.done", **at, input=written)
            else:
                yield from self._open(item)
                (part,), at = item["content"], self._begun[item["type"]]
                told = {key: part[key] for key in ("text", "logprobs") if key in part}
                yield self._event(f"{part['type']}.done", **at, **told)
                if item["type"] == "message":
                    yield self._event("content_part.done", **at, part=part)
            yield self._event("output_item.done", output_index=index, item=item)
        yield self._event(whole["status"], response=whole)

    def fail(self, refusal: RequestError) -> str:
        error = chat.error(refusal)["error"]
        number = next(self._numbers)
        return _sse(
            "error",
            sequence_number=number,
            error=error,
            code=refusal.code,
            message=str(refusal),
            param=None,
        )

    def _open(self, item: Json) -> Iterator[str]:
        if item["type"] in self._begun:
            return
        index = len(self._begun)
        at = self._begun[item["type"]] = {
            "item_id": item["id"],
            "output_index": index,
            "content_index": 0,
        }
        opened = item | {"content": [], "status": "in_progress"}
        yield self._event("output_item.added", output_index=index, item=opened)
        if item["type"] == "message":
            part = item["content"][0] | {"text": "", "logprobs": []}
            yield self._event("content_part.added", **at, part=part)

    def _event(self, kind: str, **fields: Any) -> str:
        return _sse(f"response.{kind}", sequence_number=next(self._numbers), **fields)
