"""OpenAI's chat completions API."""

import json
import time
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from agl._errors import RequestError
from agl._gateway.dialect import Asked, Json, Open, Recall, validated
from agl._types import ChatRequest, Completion


class _Function(Open):
    name: str


class _Tool(Open):
    type: Literal["function"] = "function"
    function: _Function


class _Part(Open):
    type: str
    text: str | None = None


class _Message(Open):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    tool_calls: list[_Tool] | None = None


class _JsonSchema(Open):
    schema_: Json | None = Field(default=None, alias="schema")


class _ResponseFormat(Open):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None


class _StreamOptions(Open):
    include_usage: bool | None = None


class ChatBody(Open):
    model: str | None = None
    messages: list[_Message] = Field(min_length=1)
    tools: list[_Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | _Tool | None = None
    response_format: _ResponseFormat | None = None
    n: int | None = Field(default=None, ge=1, le=128)
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    stop: str | list[str] | None = None
    temperature: float | None = Field(default=None, ge=0)
    top_p: float | None = Field(default=None, ge=0, le=1)
    seed: int | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None


async def parse(raw: bytes, recall: Recall) -> Asked:
    body = validated(ChatBody, raw)
    fields = json.loads(raw)  # as written: a template renders keys in the order given
    extra = body.model_extra or {}
    if extra.get("functions"):
        raise RequestError("`functions` is the retired form of `tools`: send `tools`")
    stop = [body.stop] if isinstance(body.stop, str) else body.stop or []
    request = ChatRequest(
        messages=fields["messages"],
        tools=fields.get("tools") or [],
        tool_choice=fields.get("tool_choice") or "auto",
        response_format=fields.get("response_format"),
        n=body.n or 1,
        max_tokens=body.max_completion_tokens or body.max_tokens,
        stop=[text for text in stop if text],
        temperature=body.temperature,
        top_p=body.top_p,
        extra=extra,
    )
    usage = {"include_usage": body.stream_options and body.stream_options.include_usage}
    return Asked(request, fields | {"stream_options": usage}, body.stream, body.seed)


def reply(asked: Asked, completion: Completion, call_id: str) -> Json:
    return {
        "id": f"chatcmpl-{call_id}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": asked.fields.get("model") or "agl",
        "choices": [
            {"index": i, "message": c.message, "finish_reason": c.finish_reason, "logprobs": None}
            for i, c in enumerate(completion.choices)
        ],
        "usage": {
            "prompt_tokens": completion.prompt_tokens,
            "completion_tokens": completion.completion_tokens,
            "total_tokens": completion.prompt_tokens + completion.completion_tokens,
        },
    }


def events(asked: Asked, whole: Json) -> Iterator[str]:
    head = {key: whole[key] for key in ("id", "created", "model")}

    def event(choices: list[Json], **more: Any) -> str:
        chunk = {**head, "object": "chat.completion.chunk", "choices": choices, **more}
        return f"data: {json.dumps(chunk)}\n\n"

    for choice in whole["choices"]:
        message = dict(choice["message"])
        calls = message.pop("tool_calls", None) or []
        for delta in (message, *({"tool_calls": [{**c, "index": i}]} for i, c in enumerate(calls))):
            yield event([{"index": choice["index"], "delta": delta, "finish_reason": None}])
        yield event(
            [{"index": choice["index"], "delta": {}, "finish_reason": choice["finish_reason"]}]
        )
    if asked.fields["stream_options"]["include_usage"]:
        yield event([], usage=whole["usage"])
    yield "data: [DONE]\n\n"


def error(refusal: RequestError) -> Json:
    kind = "invalid_request_error" if refusal.status < 500 else "server_error"
    return {"error": {"message": str(refusal), "type": kind, "code": refusal.code, "param": None}}
