"""Anthropic's Messages API, translated to and from chat messages."""

import json
from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from agl._errors import RequestError
from agl._gateway.dialect import (
    Asked,
    Json,
    Open,
    Recall,
    function_tool,
    named_event,
    present,
    simplest,
    tool_call,
    validated,
)
from agl._types import ChatRequest, Completion, Message

_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large"}


class _Text(Open):
    type: Literal["text"]
    text: str


class _Source(Open):
    type: Literal["base64", "url"]
    url: str = ""
    media_type: str = ""
    data: str = ""


class _Image(Open):
    type: Literal["image"]
    source: _Source


class _ToolUse(Open):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class _ToolResult(Open):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | list[Annotated[_Text | _Image, Field(discriminator="type")]] = ""


_Block = Annotated[_Text | _Image | _ToolUse | _ToolResult, Field(discriminator="type")]


class _Turn(Open):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block]


class _Tool(Open):
    type: Literal["custom"] | None = None
    name: str
    description: str | None = None
    input_schema: Json


class _ToolChoice(Open):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""


class _Format(Open):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class _OutputConfig(Open):
    format: _Format | None = None


class MessagesBody(Open):
    model: str | None = None
    messages: list[_Turn] = Field(min_length=1)
    system: str | list[_Text] | None = None
    tools: list[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    output_config: _OutputConfig | None = None
    max_tokens: int | None = Field(default=None, ge=1)
    stop_sequences: list[str] | None = None
    temperature: float | None = Field(default=None, ge=0)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = None
    stream: bool | None = None


async def parse(raw: bytes, recall: Recall) -> Asked:
    body = validated(MessagesBody, raw)
    if body.messages[-1].role == "assistant":
        raise RequestError("the gateway cannot continue a prefilled reply: end with a user turn")
    messages = [{"role": "system", "content": _content(body.system)}] if body.system else []
    wanted = body.output_config and body.output_config.format
    request = ChatRequest(
        messages=messages + [message for turn in body.messages for message in _messages(turn)],
        tools=[function_tool(t.name, t.description, t.input_schema) for t in body.tools or ()],
        tool_choice=_tool_choice(body.tool_choice),
        response_format=wanted
        and {"type": "json_schema", "json_schema": {"name": "output", "schema": wanted.schema_}},
        max_tokens=body.max_tokens,
        stop=[text for text in body.stop_sequences or () if text],
        temperature=body.temperature,
        top_p=body.top_p,
        extra=present(top_k=body.top_k),
    )
    return Asked(request, json.loads(raw), body.stream)


def _messages(turn: _Turn) -> Iterator[Message]:
    blocks = [] if isinstance(turn.content, str) else turn.content
    results = [block for block in blocks if isinstance(block, _ToolResult)]
    calls = [
        tool_call(block.id, block.name, json.dumps(block.input, ensure_ascii=False))
        for block in blocks
        if isinstance(block, _ToolUse)
    ]
    for each in results:
        yield {"role": "tool", "tool_call_id": each.tool_use_id, "content": _content(each.content)}
    if (content := _content(turn.content)) or calls or not results:
        yield {"role": turn.role, "content": content} | present(tool_calls=calls or None)


def _content(blocks: str | list[_Block] | list[_Text] | list[_Text | _Image]) -> str | list[Json]:
    if isinstance(blocks, str):
        return blocks
    parts: list[Json] = []
    for block in blocks:
        if isinstance(block, _Text):
            parts.append({"type": "text", "text": block.text})
        elif isinstance(block, _Image):
            url = block.source.url or f"data:{block.source.media_type};base64,{block.source.data}"
            parts.append({"type": "image_url", "image_url": {"url": url}})
    return simplest(parts)


def _tool_choice(choice: _ToolChoice | None) -> str | Json:
    if choice and choice.type == "tool":
        return function_tool(choice.name, None, None)
    return "auto" if not choice else "required" if choice.type == "any" else choice.type


def reply(asked: Asked, completion: Completion, call_id: str) -> Json:
    (choice,) = completion.choices
    text = choice.message.get("content")
    content: list[Json] = [{"type": "text", "text": text}] if text else []
    content += map(_block, choice.message.get("tool_calls") or ())
    ending = "tool_use" if any(block["type"] == "tool_use" for block in content) else "end_turn"
    return {
        "id": f"msg_{call_id}",
        "type": "message",
        "role": "assistant",
        "model": asked.fields.get("model") or "agl",
        # Agents index the first block without a check.
        "content": content or [{"type": "text", "text": ""}],
        "stop_reason": "max_tokens" if choice.finish_reason == "length" else ending,
        "stop_sequence": None,
        "usage": {
            "input_tokens": completion.prompt_tokens,
            "output_tokens": completion.completion_tokens,
        },
    }


def _block(call: Json) -> Json:
    """A call whose arguments are no JSON object cannot be a tool_use, and so is text."""
    function = call["function"]
    try:
        arguments = json.loads(function["arguments"])
    except ValueError:
        arguments = None
    if isinstance(arguments, dict):
        return {"type": "tool_use", "id": call["id"], "name": function["name"], "input": arguments}
    return {"type": "text", "text": f"{function['name']}({function['arguments']})"}


def events(asked: Asked, whole: Json) -> Iterator[str]:
    usage = whole["usage"]
    begun = whole | {"content": [], "stop_reason": None, "usage": usage | {"output_tokens": 0}}
    yield named_event("message_start", message=begun)
    for index, block in enumerate(whole["content"]):
        if block["type"] == "text":
            empty, delta = {"text": ""}, {"type": "text_delta", "text": block["text"]}
        else:
            written = json.dumps(block["input"])
            empty, delta = {"input": {}}, {"type": "input_json_delta", "partial_json": written}
        yield named_event("content_block_start", index=index, content_block=block | empty)
        yield named_event("content_block_delta", index=index, delta=delta)
        yield named_event("content_block_stop", index=index)
    ending = {"stop_reason": whole["stop_reason"], "stop_sequence": None}
    yield named_event("message_delta", delta=ending, usage=usage)
    yield named_event("message_stop")


def error(refusal: RequestError) -> Json:
    usual = "invalid_request_error" if refusal.status < 500 else "api_error"
    kind = _ERROR_TYPES.get(refusal.status, usual)
    return {"type": "error", "error": {"type": kind, "message": str(refusal), "code": refusal.code}}
