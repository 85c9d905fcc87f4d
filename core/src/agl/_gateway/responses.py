"""OpenAI's Responses API, translated to and from chat messages."""

import math
import re
import time
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from agl._contracts.chat import ChatRequest, Completion, Message
from agl._contracts.errors import RequestError
from agl._gateway import chat
from agl._gateway.api import (
    Extensible,
    FindCall,
    Json,
    ParsedRequest,
    add_thought,
    allowed_tools,
    collapse_text,
    drop_none,
    function_tool,
    parse_body,
    reject_unsupported,
    tool_call,
    unknown_fields,
)
from agl._gateway.response_tools import AnyTool, Toolbox, custom_arguments, flat_name

error = chat.error

# Each needs state or tools that live on OpenAI's own servers.
_UNSUPPORTED = {
    "conversation": "use previous_response_id, or send the history in `input`",
    "prompt": "send the prompt's text in `instructions`",
    "background": "leave it out",
}
_LOGPROBS = "message.output_text.logprobs"


class _Text(Extensible):
    type: Literal["input_text", "output_text"]
    text: str
    logprobs: Any = None


class _Image(Extensible):
    type: Literal["input_image"]
    image_url: str


_Content = str | list[Annotated[_Text | _Image, Field(discriminator="type")]]


class _Item(Extensible):
    """An input item. Agents send a response's output items back unchanged, with these fields."""

    type: str = "message"
    id: str | None = None
    status: str | None = None


class _Message(_Item):
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content


class _Call(_Item):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str


class _CustomCall(_Item):
    call_id: str
    name: str
    namespace: str | None = None
    input: str


class _Reference(_Item):
    """Stands for an item of an earlier response."""


class _MoreTools(_Item):
    role: str | None = None
    tools: list[AnyTool]


class _Output(_Item):
    call_id: str
    output: _Content


class _ThoughtText(Extensible):
    type: str
    text: str


class _Thought(_Item):
    summary: list[_ThoughtText] | None = None
    content: list[_ThoughtText] | None = None


_AnyItem = Annotated[
    Annotated[_Message, Tag("message")]
    | Annotated[_Call, Tag("function_call")]
    | Annotated[_CustomCall, Tag("custom_tool_call")]
    | Annotated[_Thought, Tag("reasoning")]
    | Annotated[_Reference, Tag("item_reference")]
    | Annotated[_MoreTools, Tag("additional_tools")]
    | Annotated[_Output, Tag("custom_tool_call_output")]
    | Annotated[_Output, Tag("function_call_output")],
    Discriminator(lambda item: str(item.get("type", "message")) if type(item) is dict else None),
]


class _Function(Extensible):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None

    @property
    def flat_name(self) -> str:
        return flat_name(self.namespace, self.name)


class _AllowedTools(Extensible):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[_Function]


class _Reasoning(Extensible):
    effort: str | None = None
    summary: str | None = None


class _Format(Extensible):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    schema_: Json | None = Field(default=None, alias="schema")


class _TextOptions(Extensible):
    format: _Format | None = None


class ResponsesBody(Extensible):
    """OpenAI's Responses."""

    model: str | None = None
    input: str | list[_AnyItem] = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[AnyTool] | None = None
    tool_choice: Literal["auto", "none", "required"] | _Function | _AllowedTools | None = None
    parallel_tool_calls: bool | None = None
    text: _TextOptions | None = None
    max_output_tokens: int | None = Field(default=None, ge=1)
    temperature: float | None = Field(default=None, ge=0)
    top_p: float | None = Field(default=None, ge=0, le=1)
    stream: bool | None = None
    reasoning: _Reasoning | None = None
    include: list[str] | None = None
    top_logprobs: int | None = None
    metadata: Json | None = None
    chat_template_kwargs: Json | None = None


async def parse(raw: bytes, find_call: FindCall) -> ParsedRequest:
    body, fields = parse_body(ResponsesBody, raw)
    reject_unsupported(fields, _UNSUPPORTED)
    messages = [{"role": "system", "content": body.instructions}] if body.instructions else []
    if body.previous_response_id:
        messages += await _history(body.previous_response_id, find_call)
    items = (
        [_Message(role="user", content=body.input)] if isinstance(body.input, str) else body.input
    )
    said = [
        await _referred(item.id or "", find_call) if isinstance(item, _Reference) else item
        for item in items
        if not isinstance(item, _MoreTools)
    ]
    if not (messages := messages + _messages(said)):
        raise RequestError("input: there is nothing to answer")
    choice = body.tool_choice or "auto"
    more = [tool for item in items if isinstance(item, _MoreTools) for tool in item.tools]
    toolbox = Toolbox([*(body.tools or ()), *more])
    tools = toolbox.functions()
    if isinstance(choice, _AllowedTools):
        tools, choice = allowed_tools(tools, [each.flat_name for each in choice.tools]), choice.mode
    included = body.include or []
    request = ChatRequest(
        messages=messages,
        tools=tools,
        tool_choice=choice
        if isinstance(choice, str)
        else function_tool(choice.flat_name, None, None),
        response_format=_response_format(body.text.format if body.text else None),
        max_tokens=body.max_output_tokens,
        temperature=body.temperature,
        top_p=body.top_p,
        extra=drop_none(
            parallel_tool_calls=body.parallel_tool_calls if tools else None,
            reasoning_effort=body.reasoning and body.reasoning.effort,
            logprobs=_LOGPROBS in included or bool(body.top_logprobs) or None,
            top_logprobs=body.top_logprobs or None,
            chat_template_kwargs=body.chat_template_kwargs,
        ),
    )
    ignored = unknown_fields(body) + [f"include.{each}" for each in included if each != _LOGPROBS]
    notes = {"instructions": bool(body.instructions)}
    ignored += toolbox.set_aside
    return ParsedRequest(request, fields, body.stream, None, notes, ignored, toolbox.item)


async def _referred(item_id: str, find_call: FindCall) -> _Message | _Thought | _Call:
    named = re.fullmatch(r"(msg|rs|fc)_([0-9a-f]+)(?:_(\d{1,6}))?", item_id)
    if named and (earlier := await find_call(named[2])):
        message = earlier.attributes["choices"][0]["message"]
        if named[1] == "msg":
            return _Message(role="assistant", content=message.get("content") or "")
        if named[1] == "rs":
            thought = message.get("reasoning_content") or ""
            return _Thought(content=[_ThoughtText(type="reasoning_text", text=thought)])
        for call in (message.get("tool_calls") or [])[int(named[3] or 0) :]:
            return _Call(call_id=call["id"], **call["function"])
    raise RequestError(f"the item_reference {item_id!r} names no item of this rollout's responses")


async def _history(response_id: str, find_call: FindCall) -> list[Message]:
    earlier = await find_call(response_id.removeprefix("resp_"))
    if earlier is None:
        message = f"previous_response_id {response_id!r} is no response of this rollout"
        raise RequestError(message, "previous_response_not_found")
    stored = earlier.attributes
    # Instructions are not carried over to the next response.
    sent = stored["messages"][1:] if stored.get("instructions") else stored["messages"]
    return [*sent, stored["choices"][0]["message"]]


def _messages(items: list[_Message | _Thought | _Call | _CustomCall | _Output]) -> list[Message]:
    messages: list[Message] = []
    # One reply's thought, text and calls are separate items, and must be one turn again.
    for item, previous in zip(items, [None, *items], strict=False):
        if isinstance(item, _Output):
            content = _content(item.output)
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content})
        elif isinstance(item, _Message):
            message = {"role": item.role, "content": _content(item.content)}
            follows_thought = item.role == "assistant" and isinstance(previous, _Thought)
            messages.append(messages.pop() | message if follows_thought else message)
        else:
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": None})
            if isinstance(item, _Thought):
                parts = item.content or item.summary or ()
                add_thought(messages[-1], "\n".join(part.text for part in parts))
            else:
                written = (
                    item.arguments if isinstance(item, _Call) else custom_arguments(item.input)
                )
                call = tool_call(item.call_id, flat_name(item.namespace, item.name), written)
                messages[-1].setdefault("tool_calls", []).append(call)
    return messages


def _content(content: _Content) -> str | list[Json]:
    if isinstance(content, str):
        return content
    return collapse_text(
        [
            {"type": "text", "text": part.text}
            if isinstance(part, _Text)
            else {"type": "image_url", "image_url": {"url": part.image_url}}
            for part in content
        ]
    )


def _response_format(wanted: _Format | None) -> Json | None:
    if wanted and wanted.type == "json_schema":
        schema = wanted.model_dump(by_alias=True, exclude={"type"}, exclude_unset=True)
        return {"type": "json_schema", "json_schema": schema}
    return wanted and {"type": wanted.type}


def reply(parsed: ParsedRequest, completion: Completion, call_id: str) -> Json:
    (choice,), fields = completion.choices, parsed.fields
    # The Agents SDK raises on an incomplete response, so only the agent's own cap gives one. At
    # the run's cap the reply is delivered, so that a rambling rollout still gets its low score.
    own_cap = completion.completion_tokens >= (parsed.request.max_tokens or math.inf)
    status = "incomplete" if choice.finish_reason == "length" and own_cap else "completed"
    calls, text = choice.message.get("tool_calls") or [], choice.message.get("content") or ""
    output: list[Json] = []
    if thought := choice.message.get("reasoning_content"):
        wants_summary = (fields.get("reasoning") or {}).get("summary")
        output.append(
            {
                "type": "reasoning",
                "id": f"rs_{call_id}",
                "summary": [{"type": "summary_text", "text": thought}] if wants_summary else [],
                "content": [{"type": "reasoning_text", "text": thought}],
            }
        )
    if text or not calls:
        entries = choice.logprob_entries or []
        part = {"type": "output_text", "text": text, "annotations": [], "logprobs": entries}
        message = {"type": "message", "id": f"msg_{call_id}", "role": "assistant"}
        output.append(message | {"status": status, "content": [part]})
    for index, call in enumerate(calls):
        item = {"id": f"fc_{call_id}_{index}", "call_id": call["id"], "status": "completed"}
        output.append(item | parsed.call_item(call["function"]))
    echoed = ("instructions", "max_output_tokens", "previous_response_id", "text", "metadata")
    return {
        "id": f"resp_{call_id}",
        "object": "response",
        "created_at": int(time.time()),
        "model": fields.get("model") or "agl",
        "status": status,
        "error": None,
        "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
        "output": output,
        "tools": fields.get("tools") or [],
        "tool_choice": fields.get("tool_choice") or "auto",
        "parallel_tool_calls": fields.get("parallel_tool_calls") is not False,
        **{name: fields.get(name) for name in echoed},
        "usage": {
            "input_tokens": completion.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": completion.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": choice.thinking_tokens},
            "total_tokens": completion.prompt_tokens + completion.completion_tokens,
        },
    }
