"""What the APIs that the gateway answers have in common."""

import json
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from agl._contracts.chat import ChatRequest, Completion
from agl._contracts.errors import RequestError
from agl._contracts.trajectories import Span

Json = dict[str, Any]
FindCall = Callable[[str], Awaitable[Span | None]]
"""Finds an earlier call of the same attempt by its id."""


@dataclass(frozen=True)
class ParsedRequest:
    request: ChatRequest
    fields: Json
    """The body as it was sent."""
    stream: bool | None
    seed: int | None = None
    notes: Json = field(default_factory=dict)
    """Stored with the call, for a later call that names it in `previous_response_id`."""
    ignored: list[str] = field(default_factory=list)
    """The fields that no engine will see."""
    call_item: Callable[[Json], Json] = dict
    """Turns a sampled call's function into the form in which its tool was offered."""


class ChatAPI(Protocol):
    async def parse(self, raw: bytes, find_call: FindCall) -> ParsedRequest: ...

    def reply(self, parsed: ParsedRequest, completion: Completion, call_id: str) -> Json: ...

    def error(self, refusal: RequestError) -> Json: ...


class Extensible(BaseModel):
    """Providers add fields all the time, so unknown ones pass."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)


Body = TypeVar("Body", bound=Extensible)


_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")


def parse_body(kind: type[Body], raw: bytes) -> tuple[Body, Json]:
    """The validated body, and its raw JSON: a chat template renders keys in the order sent."""
    try:
        fields = json.loads(raw.decode())
    except ValueError as error:
        raise RequestError(f"the request body: Invalid JSON: {error}") from None
    if _SURROGATE.search(raw):  # half an emoji is valid JSON, and no tokenizer takes it
        text = json.dumps(fields, ensure_ascii=False)
        fields = json.loads(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))
    try:
        return kind.model_validate(fields), fields
    except ValidationError as error:
        # A union fails once for each member. The deepest failure says the most.
        problem = max(error.errors(), key=lambda each: len(each["loc"]))
        where = ".".join(str(key) for key in problem["loc"] if "[" not in str(key))
        why = "Input should be an object" if problem["type"] == "model_type" else problem["msg"]
        raise RequestError(f"{where or 'the request body'}: {why}") from None


def unknown_fields(node: Any, path: str = "") -> list[str]:
    """The paths of the non-empty fields, at any depth, that the body's classes do not declare."""
    if isinstance(node, list):
        return list(dict.fromkeys(name for item in node for name in unknown_fields(item, path)))
    if not isinstance(node, Extensible):
        return []
    names = [path + name for name, value in (node.model_extra or {}).items() if value]
    for name, value in vars(node).items():
        names += unknown_fields(value, f"{path}{name}.")
    return names


def reject_unsupported(fields: Json, fixes: dict[str, str]) -> None:
    for name, fix in fixes.items():
        if fields.get(name):
            raise RequestError(f"the gateway has no `{name}`: {fix}", "unsupported_parameter")


def allowed_tools(tools: list[Json], names: list[str]) -> list[Json]:
    if unknown := set(names) - {tool["function"]["name"] for tool in tools}:
        raise RequestError(f"allowed_tools names {min(unknown)!r}, which is not in `tools`")
    return [tool for tool in tools if tool["function"]["name"] in names]


def drop_none(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def function_tool(name: str, description: str | None, parameters: Json | None) -> Json:
    function = drop_none(name=name, description=description, parameters=parameters)
    return {"type": "function", "function": function}


def tool_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def arguments_of(call: Json) -> Json | None:
    """None if they are not a JSON object."""
    try:
        arguments = json.loads(call["function"]["arguments"])
    except ValueError:
        return None
    return arguments if isinstance(arguments, dict) else None


def explained(refusal: RequestError, full_context: str) -> str:
    """Clients know a full context by its provider's own words, and then trim their history."""
    is_full = refusal.code == "context_length_exceeded"
    return f"{full_context}: {refusal}" if is_full else str(refusal)


def collapse_text(parts: list[Json]) -> str | list[Json]:
    """One text part as plain text, which is how the model gave it."""
    return parts[0]["text"] if [part["type"] for part in parts] == ["text"] else parts or ""


def add_thought(message: Json, thought: str) -> None:
    if thought:
        earlier = message.get("reasoning_content")
        message["reasoning_content"] = f"{earlier}\n{thought}" if earlier else thought
