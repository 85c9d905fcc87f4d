"""OpenAI's chat completions API."""

import dataclasses
import time
from typing import Literal

from pydantic import Field

from agl._contracts.chat import ChatRequest, Choice, Completion
from agl._contracts.errors import RequestError
from agl._gateway.api import (
    Extensible,
    FindCall,
    Json,
    ParsedRequest,
    allowed_tools,
    drop_none,
    explained,
    parse_body,
    reject_unsupported,
    unknown_fields,
)

_UNSUPPORTED = {
    "functions": "it is the retired form of `tools`, so send `tools`",
    "function_call": "it is the retired form of `tool_choice`, so send `tool_choice`",
    "raw_prompt": "send the text to /v1/completions",
}


class _Function(Extensible):
    name: str


class _Tool(Extensible):
    type: Literal["function"] = "function"
    function: _Function


class _Part(Extensible):
    type: str
    text: str | None = None


class _Message(Extensible):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    tool_calls: list[_Tool] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _AllowedTools(Extensible):
    mode: Literal["auto", "required"]
    tools: list[_Tool]


class _AllowedChoice(Extensible):
    type: Literal["allowed_tools"]
    allowed_tools: _AllowedTools


class _JsonSchema(Extensible):
    schema_: Json | None = Field(default=None, alias="schema")


class _ResponseFormat(Extensible):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None


class _StreamOptions(Extensible):
    include_usage: bool | None = None


class SamplingFields(Extensible):
    """What chat completions and plain completions share."""

    model: str | None = None
    n: int | None = Field(default=None, ge=1, le=128)
    max_tokens: int | None = Field(default=None, ge=1)
    stop: str | list[str] | None = None
    temperature: float | None = Field(default=None, ge=0)
    top_p: float | None = Field(default=None, ge=0, le=1)
    seed: int | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None

    def parsed(self, request: ChatRequest, fields: Json) -> ParsedRequest:
        stop = [self.stop] if isinstance(self.stop, str) else self.stop or []
        request = dataclasses.replace(
            request,
            n=self.n or 1,
            max_tokens=request.max_tokens or self.max_tokens,
            stop=[text for text in stop if text],
            temperature=self.temperature,
            top_p=self.top_p,
        )
        usage = self.stream_options and self.stream_options.include_usage
        fields |= {"stream_options": {"include_usage": usage}}
        ignored = unknown_fields(self.stream_options, "stream_options.")
        return ParsedRequest(request, fields, self.stream, self.seed, ignored=ignored)


class ChatBody(SamplingFields):
    """OpenAI's chat completions."""

    messages: list[_Message] = Field(min_length=1)
    tools: list[_Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | _Tool | _AllowedChoice | None = None
    response_format: _ResponseFormat | None = None
    max_completion_tokens: int | None = Field(default=None, ge=1)
    logprobs: bool | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: Json | None = None
    structured_outputs: Json | None = None


_FOR_THE_ENGINE = (
    "logprobs",
    "max_completion_tokens",
    "parallel_tool_calls",
    "reasoning_effort",
    "chat_template_kwargs",
    "structured_outputs",
)


async def parse(raw: bytes, find_call: FindCall) -> ParsedRequest:
    body, fields = parse_body(ChatBody, raw)
    reject_unsupported(fields, _UNSUPPORTED)
    extra = (body.model_extra or {}) | drop_none(**{k: getattr(body, k) for k in _FOR_THE_ENGINE})
    tools, choice = fields.get("tools") or [], fields.get("tool_choice") or "auto"
    if isinstance(body.tool_choice, _AllowedChoice):
        allowed = body.tool_choice.allowed_tools
        names = [tool.function.name for tool in allowed.tools]
        tools, choice = allowed_tools(tools, names), allowed.mode
    request = ChatRequest(
        messages=fields["messages"],
        tools=tools,
        tool_choice=choice,
        response_format=fields.get("response_format"),
        max_tokens=body.max_completion_tokens,
        extra=extra,
    )
    return body.parsed(request, fields)


def reply(parsed: ParsedRequest, completion: Completion, call_id: str) -> Json:
    return {
        "id": f"chatcmpl-{call_id}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": parsed.fields.get("model") or "agl",
        "choices": [_choice(index, each) for index, each in enumerate(completion.choices)],
        "usage": {
            "prompt_tokens": completion.prompt_tokens,
            "completion_tokens": completion.completion_tokens,
            "total_tokens": completion.prompt_tokens + completion.completion_tokens,
            "completion_tokens_details": {
                "reasoning_tokens": sum(each.thinking_tokens for each in completion.choices)
            },
        },
    }


def _choice(index: int, choice: Choice) -> Json:
    entries = choice.logprob_entries
    return {
        "index": index,
        # DeepSeek's and llama.cpp's clients read `reasoning_content`. vLLM's read `reasoning`.
        "message": choice.message | drop_none(reasoning=choice.message.get("reasoning_content")),
        "finish_reason": choice.finish_reason,
        "logprobs": None if entries is None else {"content": entries, "refusal": None},
    }


def error(refusal: RequestError) -> Json:
    kind = "invalid_request_error" if refusal.status < 500 else "server_error"
    message = explained(refusal, "This model's maximum context length is exceeded")
    return {"error": {"message": message, "type": kind, "code": refusal.code, "param": None}}
