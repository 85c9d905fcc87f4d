"""Google's generateContent, translated to and from chat messages."""

import json
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import ConfigDict, Field
from pydantic.alias_generators import to_camel

from agl._contracts.chat import ChatRequest, Choice, Completion, Message
from agl._contracts.errors import RequestError
from agl._gateway.api import (
    Extensible,
    FindCall,
    Json,
    ParsedRequest,
    add_thought,
    allowed_tools,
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

_STATUSES = {400: "INVALID_ARGUMENT", 401: "UNAUTHENTICATED", 404: "NOT_FOUND", 503: "UNAVAILABLE"}
_MODES = {"ANY": "required", "NONE": "none"}
_UNSUPPORTED: dict[str, str] = dict.fromkeys(
    ("cachedContent", "cached_content"), "send it in `contents`"
)


class _Object(Extensible):
    """Google takes each name in camelCase and in snake_case, and its own SDK mixes them."""

    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True)


class _Closed(_Object):
    """Any other field is content or a tool that only Google's servers have."""

    model_config = ConfigDict(extra="forbid")


class _Blob(_Object):
    mime_type: str = Field(pattern="^image/")
    data: str


class _Call(_Object):
    id: str | None = None
    name: str
    args: Json | None = None


class _Result(_Object):
    id: str | None = None
    name: str
    response: Json


class _Part(_Closed):
    text: str | None = None
    thought: bool | None = None
    thought_signature: str | None = None
    inline_data: _Blob | None = None
    function_call: _Call | None = None
    function_response: _Result | None = None


class _Content(_Object):
    role: Literal["user", "model", "system", "tool", "function"] | None = None
    parts: list[_Part] = Field(default_factory=list)


class _Function(_Object):
    name: str
    description: str | None = None
    parameters: Json | None = None
    parameters_json_schema: Json | None = None


class _Tool(_Closed):
    function_declarations: list[_Function] = Field(default_factory=list)


class _Calling(_Object):
    mode: Literal["AUTO", "ANY", "NONE", "VALIDATED", "MODE_UNSPECIFIED"] = "AUTO"
    allowed_function_names: list[str] | None = None


class _ToolConfig(_Object):
    function_calling_config: _Calling = _Calling()


class _Thinking(_Object):
    include_thoughts: bool | None = None
    thinking_budget: int | None = None
    thinking_level: str | None = None


class _Generation(_Object):
    candidate_count: int | None = Field(default=None, ge=1, le=128)
    max_output_tokens: int | None = Field(default=None, ge=1)
    stop_sequences: list[str] | None = None
    temperature: float | None = Field(default=None, ge=0)
    top_p: float | None = Field(default=None, ge=0, le=1)
    seed: int | None = None
    response_mime_type: Literal["text/plain", "application/json"] | None = None
    response_schema: Json | None = None
    response_json_schema: Json | None = None
    thinking_config: _Thinking = _Thinking()


class GeminiBody(_Object):
    """Google's generateContent."""

    contents: list[_Content] = Field(min_length=1)
    system_instruction: _Content | None = None
    tools: list[_Tool] | None = None
    tool_config: _ToolConfig = _ToolConfig()
    generation_config: _Generation = _Generation()


async def parse(raw: bytes, find_call: FindCall) -> ParsedRequest:
    body, fields = parse_body(GeminiBody, raw)
    reject_unsupported(fields, _UNSUPPORTED)
    config, calling = body.generation_config, body.tool_config.function_calling_config
    system = body.system_instruction and _content(body.system_instruction.parts)
    tools = [
        function_tool(f.name, f.description, f.parameters_json_schema or _schema(f.parameters))
        for tool in body.tools or ()
        for f in tool.function_declarations
    ]
    names, thinking = calling.allowed_function_names, config.thinking_config
    effort = "none" if thinking.thinking_budget == 0 else thinking.thinking_level
    request = ChatRequest(
        messages=[{"role": "system", "content": system}] * bool(system) + _history(body.contents),
        tools=allowed_tools(tools, names) if names else tools,
        tool_choice=_MODES.get(calling.mode, "auto"),
        response_format=_response_format(config),
        n=config.candidate_count or 1,
        max_tokens=config.max_output_tokens,
        stop=[text for text in config.stop_sequences or () if text],
        temperature=config.temperature,
        top_p=config.top_p,
        extra=drop_none(reasoning_effort=effort and effort.lower()),
    )
    ignored = unknown_fields(body) + ["thinkingBudget"] * ((thinking.thinking_budget or 0) > 0)
    fields |= {"includeThoughts": thinking.include_thoughts}
    return ParsedRequest(request, fields, False, config.seed, ignored=ignored)


def _history(contents: list[_Content]) -> list[Message]:
    turns: list[_Content] = []
    for content in contents:  # a chat keeps each chunk of a streamed reply as a turn of its own
        if turns and turns[-1].role == content.role == "model":
            content = _Content(role="model", parts=turns.pop().parts + content.parts)
        turns.append(content)
    messages: list[Message] = []
    waiting: list[Json] = []
    for number, turn in enumerate(turns):
        if turn.role == "model":
            messages.append(_reply_message(turn.parts, number))
            waiting = list(messages[-1].get("tool_calls", ()))
        else:
            messages += _results(turn.parts, waiting)
            if content := _content(turn.parts):
                messages.append({"role": "user", "content": content})
    if not messages or messages[-1]["role"] == "assistant":
        raise RequestError("contents: there is nothing to answer; end with a user's turn")
    return messages


def _reply_message(parts: list[_Part], turn: int) -> Message:
    calls = [
        tool_call(c.id or f"call_{turn}_{n}", c.name, json.dumps(c.args or {}, ensure_ascii=False))
        for n, part in enumerate(parts)
        if (c := part.function_call)
    ]
    words = "".join(part.text or "" for part in parts if not part.thought)
    message = {"role": "assistant", "content": words} | drop_none(tool_calls=calls or None)
    add_thought(message, "".join(part.text or "" for part in parts if part.thought))
    return message


def _results(parts: list[_Part], waiting: list[Json]) -> Iterator[Message]:
    """Ids are optional: a result without one answers the first open call of its name."""
    for result in filter(None, (part.function_response for part in parts)):
        named = [call for call in waiting if call["function"]["name"] == result.name]
        if not named:
            raise RequestError(f"contents: the result of {result.name!r} follows no such call")
        waiting.remove(call := next((each for each in named if each["id"] == result.id), named[0]))
        content = json.dumps(result.response, ensure_ascii=False)
        yield {"role": "tool", "tool_call_id": call["id"], "content": content}


def _content(parts: list[_Part]) -> str | list[Json]:
    found: list[Json] = []
    for part in parts:
        if part.text:
            found.append({"type": "text", "text": part.text})
        elif blob := part.inline_data:
            data = blob.data.replace("-", "+").replace("_", "/")  # the SDK's is URL-safe
            url = f"data:{blob.mime_type};base64,{data}"
            found.append({"type": "image_url", "image_url": {"url": url}})
    return collapse_text(found)


def _schema(node: Any) -> Any:
    """Google's own dialect, with types in capitals and `nullable`, as JSON Schema."""
    if not isinstance(node, dict):
        return [_schema(each) for each in node] if isinstance(node, list) else node
    schema = {to_camel(key) if "_" in key else key: value for key, value in node.items()}
    schema.pop("propertyOrdering", None)
    schema |= {key: _schema(schema[key]) for key in ("items", "anyOf") if key in schema}
    if isinstance(properties := schema.get("properties"), dict):
        schema["properties"] = {name: _schema(each) for name, each in properties.items()}
    if isinstance(kind := schema.get("type"), str):
        schema["type"] = kind.lower()
    return {"anyOf": [schema, {"type": "null"}]} if schema.pop("nullable", False) else schema


def _response_format(config: _Generation) -> Json | None:
    if schema := config.response_json_schema or _schema(config.response_schema):
        return {"type": "json_schema", "json_schema": {"name": "output", "schema": schema}}
    return {"type": "json_object"} if config.response_mime_type == "application/json" else None


def text_parts(parsed: ParsedRequest, thought: str | None, words: str | None) -> list[Json]:
    shown = [{"text": thought, "thought": True}] if parsed.fields["includeThoughts"] else []
    return [part for part in (*shown, {"text": words}) if part["text"]]


def reply(parsed: ParsedRequest, completion: Completion, call_id: str) -> Json:
    thinking = sum(choice.thinking_tokens for choice in completion.choices)
    return {
        "responseId": f"resp_{call_id}",
        "modelVersion": parsed.fields["model"],
        "candidates": [_candidate(parsed, *each) for each in enumerate(completion.choices)],
        "usageMetadata": {
            "promptTokenCount": completion.prompt_tokens,
            "candidatesTokenCount": completion.completion_tokens - thinking,
            "thoughtsTokenCount": thinking,
            "totalTokenCount": completion.prompt_tokens + completion.completion_tokens,
        },
    }


def _candidate(parsed: ParsedRequest, index: int, choice: Choice) -> Json:
    message = choice.message
    parts = text_parts(parsed, message.get("reasoning_content"), message.get("content"))
    reason = "MAX_TOKENS" if choice.finish_reason == "length" else "STOP"
    for call in message.get("tool_calls") or ():
        if (arguments := arguments_of(call)) is None:
            reason = "MALFORMED_FUNCTION_CALL"
        else:
            named = {"id": call["id"], "name": call["function"]["name"]}
            parts.append({"functionCall": named | {"args": arguments}})
    content = {"role": "model", "parts": parts or [{"text": ""}]}
    return {"index": index, "content": content, "finishReason": reason}


def error(refusal: RequestError) -> Json:
    message = explained(refusal, "The input exceeds the maximum number of tokens allowed")
    status = _STATUSES.get(
        refusal.status, "INVALID_ARGUMENT" if refusal.status < 500 else "INTERNAL"
    )
    return {"error": {"code": refusal.status, "message": message, "status": status}}
