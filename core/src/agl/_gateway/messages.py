"""Anthropic's Messages API, translated to and from chat messages."""

import json
from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from agl._contracts.chat import ChatRequest, Completion, Message
from agl._contracts.errors import RequestError
from agl._gateway.api import (
    Extensible,
    FindCall,
    Json,
    ParsedRequest,
    add_thought,
    arguments_of,
    collapse_text,
    drop_none,
    explained,
    function_tool,
    parse_body,
    reject_unsupported,
    tool_call,
    unknown_fields,
)

_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large"}
# Each needs state or tools that live on Anthropic's own servers.
_UNSUPPORTED = {
    "container": "give the model a tool that runs code",
    "mcp_servers": "connect to them in the agent, and send their tools",
}
# The API demands `max_tokens`, so a client that has no limit in mind sends Claude's own.
_NO_LIMIT = 32_000
# Claude Code's first system block is meant for Anthropic's servers, and varies with the prompt.
_BILLING = "x-anthropic-billing-header:"


class _Text(Extensible):
    type: Literal["text"]
    text: str


class _Source(Extensible):
    type: Literal["base64", "url"]
    url: str = ""
    media_type: str = ""
    data: str = ""


class _Image(Extensible):
    type: Literal["image"]
    source: _Source


class _ToolUse(Extensible):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class _ToolReference(Extensible):
    """A tool that the agent's own tool search found."""

    type: Literal["tool_reference"]
    tool_name: str


_Result = Annotated[_Text | _Image | _ToolReference, Field(discriminator="type")]


class _ToolResult(Extensible):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | list[_Result] = ""


class _Thought(Extensible):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""


_Block = Annotated[_Text | _Image | _ToolUse | _ToolResult | _Thought, Field(discriminator="type")]


class _Turn(Extensible):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block]


class _Tool(Extensible):
    type: Literal["custom"] | None = None
    name: str
    description: str | None = None
    input_schema: Json
    defer_loading: bool | None = None


class _ToolChoice(Extensible):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(Extensible):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class _Format(Extensible):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class _OutputConfig(Extensible):
    format: _Format | None = None
    effort: str | None = None


class MessagesBody(Extensible):
    """Anthropic's Messages, or the count of their tokens."""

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
    thinking: _Thinking | None = None
    chat_template_kwargs: Json | None = None


async def parse(raw: bytes, find_call: FindCall) -> ParsedRequest:
    body, fields = parse_body(MessagesBody, raw)
    reject_unsupported(fields, _UNSUPPORTED)
    if body.messages[-1].role == "assistant":
        raise RequestError("the gateway cannot continue a prefilled reply: end with a user turn")
    system = body.system
    if isinstance(system, list):
        system = [block for block in system if not block.text.startswith(_BILLING)]
    messages = [{"role": "system", "content": _content(system)}] if system else []
    found, is_unlimited = set(_found_tools(body.messages)), (body.max_tokens or 0) >= _NO_LIMIT
    tools = [tool for tool in body.tools or () if not tool.defer_loading or tool.name in found]
    wanted = body.output_config and body.output_config.format
    switch = {"enable_thinking": body.thinking.type != "disabled"} if body.thinking else {}
    one_call = body.tools and body.tool_choice and body.tool_choice.disable_parallel_tool_use
    request = ChatRequest(
        messages=messages + [message for turn in body.messages for message in _messages(turn)],
        tools=[function_tool(t.name, t.description, t.input_schema) for t in tools],
        tool_choice=_tool_choice(body.tool_choice),
        response_format=wanted
        and {"type": "json_schema", "json_schema": {"name": "output", "schema": wanted.schema_}},
        max_tokens=None if is_unlimited else body.max_tokens,
        stop=[text for text in body.stop_sequences or () if text],
        temperature=body.temperature,
        top_p=body.top_p,
        extra=drop_none(
            top_k=body.top_k,
            parallel_tool_calls=False if one_call else None,
            reasoning_effort=body.output_config and body.output_config.effort,
            chat_template_kwargs=switch | (body.chat_template_kwargs or {}) or None,
        ),
    )
    ignored = unknown_fields(body) + [f"max_tokens of {_NO_LIMIT:,} or more"] * is_unlimited
    return ParsedRequest(request, fields, body.stream, ignored=ignored)


def _found_tools(turns: list[_Turn]) -> Iterator[str]:
    for block in (block for turn in turns for block in turn.content):
        if isinstance(block, _ToolResult):
            yield from (b.tool_name for b in block.content if isinstance(b, _ToolReference))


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
    if (content := _content(turn.content)) or calls or not (results or turn.role == "system"):
        message = {"role": turn.role, "content": content} | drop_none(tool_calls=calls or None)
        for block in blocks:
            add_thought(message, block.thinking if isinstance(block, _Thought) else "")
        yield message


def _content(blocks: str | list[_Block] | list[_Text] | list[_Result]) -> str | list[Json]:
    if isinstance(blocks, str):
        return blocks
    parts: list[Json] = []
    for block in blocks:
        if isinstance(block, _Text):
            parts.append({"type": "text", "text": block.text})
        elif isinstance(block, _ToolReference):
            parts.append({"type": "text", "text": f"The tool {block.tool_name} is now available."})
        elif isinstance(block, _Image):
            url = block.source.url or f"data:{block.source.media_type};base64,{block.source.data}"
            parts.append({"type": "image_url", "image_url": {"url": url}})
    return collapse_text(parts)


def _tool_choice(choice: _ToolChoice | None) -> str | Json:
    if choice and choice.type == "tool":
        return function_tool(choice.name, None, None)
    return "auto" if not choice else "required" if choice.type == "any" else choice.type


def shows_thinking(parsed: ParsedRequest) -> bool:
    return (parsed.fields.get("thinking") or {}).get("type", "disabled") != "disabled"


def reply(parsed: ParsedRequest, completion: Completion, call_id: str) -> Json:
    (choice,) = completion.choices
    text = choice.message.get("content")
    content: list[Json] = [{"type": "text", "text": text}] if text else []
    content += map(_block, choice.message.get("tool_calls") or ())
    ending = "tool_use" if any(block["type"] == "tool_use" for block in content) else "end_turn"
    stop = choice.stop if ending == "end_turn" else None
    # Agents index the first block without a check, so there is one, and a thought only if asked.
    content = content or [{"type": "text", "text": ""}]
    thought = choice.message.get("reasoning_content")
    if thought and shows_thinking(parsed):
        content.insert(0, {"type": "thinking", "thinking": thought, "signature": call_id})
    return {
        "id": f"msg_{call_id}",
        "type": "message",
        "role": "assistant",
        "model": parsed.fields.get("model") or "agl",
        "content": content,
        "stop_reason": "max_tokens"
        if choice.finish_reason == "length"
        else "stop_sequence"
        if stop
        else ending,
        "stop_sequence": stop,
        "usage": {
            "input_tokens": completion.prompt_tokens,
            "output_tokens": completion.completion_tokens,
        },
    }


def _block(call: Json) -> Json:
    """A tool_use block, or a text block if the arguments are not a JSON object."""
    function = call["function"]
    if (arguments := arguments_of(call)) is not None:
        return {"type": "tool_use", "id": call["id"], "name": function["name"], "input": arguments}
    return {"type": "text", "text": f"{function['name']}({function['arguments']})"}


def error(refusal: RequestError) -> Json:
    usual = "invalid_request_error" if refusal.status < 500 else "api_error"
    kind = _ERROR_TYPES.get(refusal.status, usual)
    message = explained(refusal, "prompt is too long")
    return {"type": "error", "error": {"type": kind, "message": message, "code": refusal.code}}
