"""Reads a call into OpenAI's chat format.

It may be in that format, in the Responses API's, Anthropic's, LangChain's or OpenTelemetry's.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from agl_command_import._records import Call, Json, UnusableError, at, decoded

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
_ROLES |= {"developer": "system", "human": "user", "function": "tool"}
_ROLES |= {"ai": "assistant", "aimessagechunk": "assistant", "model": "assistant"}
_ROLES |= {"tool-call": "assistant", "tool-response": "user"}  # as smolagents sends them
_TEXTS = ("text", "input_text", "output_text", "refusal")
_CALLS = ("tool_call", "tool_use", "function_call")
_RESULTS = ("tool_call_response", "tool_result", "function_call_output")
# Providers give a summary of a thought at most, and that is not what the model wrote.
_THOUGHTS = ("reasoning", "thinking", "redacted_thinking")
_CUT = ("length", "max_tokens", "incomplete", "content_filter")
_REDACTED = ("__REDACTED__", "redacted-by-litellm")
_MEDIA = ("image", "audio", "file", "document", "blob", "uri", "video")


@dataclass(frozen=True)
class Exchange:
    messages: list[Json]
    """The last is the reply."""
    tools: list[Json]
    response_id: str | None
    previous_response_id: str | None


def read_call(call: Call) -> Exchange:
    if call.problem:
        raise UnusableError(call.problem)
    request, response = decoded(call.request), decoded(call.response)
    given = _request_items(request)
    if not given:
        raise _no_content(call)
    # Langfuse lists LangChain's tools among the messages.
    defined = [each for each in given if _is_definition(each)]
    messages = _read([each for each in given if not _is_definition(each)])
    system = at(request, "system", "instructions")
    if system and not (messages and messages[0]["role"] == "system"):
        messages = _read([{"role": "system", "content": system}]) + messages
    if call.is_transcript:
        while messages and messages[-1]["role"] != "assistant":
            messages.pop()
        replies = [messages.pop()] if messages else []
    else:
        replies = _read(_response_items(response))
    if any(each["content"] in _REDACTED for each in messages + replies):
        raise _no_content(call)
    reply = _merged(replies)
    if not (reply["content"].strip() or reply.get("tool_calls")):
        raise UnusableError("it has no reply")
    if messages[-1:] == [reply]:  # the list was logged after the reply had been added to it
        messages.pop()
    tools = decoded(at(request, "tools", "functions") or call.tools)
    tools = map(_tool, tools or [each["content"] for each in defined])
    ids = at(response, "id"), at(request, "previous_response_id")
    return Exchange([*messages, reply], list(filter(None, tools)), *(i and str(i) for i in ids))


def check_order(messages: list[Json]) -> None:
    """A chat template may refuse these, and that would stop a whole training run."""
    asked = [each["content"] for each in messages if each["role"] == "user"]
    before = ({"role": "system"}, *messages)
    if not asked or any(
        each["role"] == "tool" and not (last["role"] == "tool" or last.get("tool_calls"))
        for last, each in zip(before, messages, strict=False)
    ):
        raise UnusableError("the start of its conversation is missing")
    if not all(text.strip() for text in asked):
        raise UnusableError("a user's message is empty")


def _no_content(call: Call) -> UnusableError:
    return UnusableError(f"recorded without content; to record it, {call.switch}")


def _request_items(request: Any) -> list[Any]:
    if isinstance(request, dict):
        found = decoded(request["messages"]) if "messages" in request else request.get("input")
        if request and found is None and not request.keys() & {"messages", "input"}:
            raise ValueError("no messages")
        request = found
    if isinstance(request, str):
        return [{"role": "user", "content": request}] * bool(request)
    items = list(request or ())
    return items[0] if items and isinstance(items[0], list) else items  # LangChain's batch of one


def _response_items(response: Any) -> list[Any]:
    if not response or isinstance(response, list):
        return response or []
    if isinstance(response, str):
        return [{"role": "assistant", "content": response}]
    reasons = ("finish_reason", "stop_reason", "status", "generation_info.finish_reason")
    if any(str(at(response, name)).lower() in _CUT for name in reasons):
        raise UnusableError("its reply was cut off")
    for key in ("choices", "generations"):
        if key in response:
            first = (response[key] or [None])[0]
            return _response_items(first[0] if isinstance(first, list) else first)
    if response.keys() & {"role", "parts", "kwargs", "content", "call_id"}:
        return [{"role": "assistant"} | response]
    return _response_items(response["message"] if "message" in response else response["output"])


def _is_definition(item: Json) -> bool:
    content = item.get("content")
    is_schema = isinstance(content, dict) and bool({"function", "input_schema"} & content.keys())
    return item.get("role") == "tool" and is_schema and not item.get("tool_call_id")


def _read(items: list[Any]) -> list[Json]:
    """The Responses API splits one reply into several items, which are put together again."""
    messages: list[Json] = []
    for each in (message for item in items for message in _item(item)):
        pair = [*messages[-1:], each]
        if [message["role"] for message in pair] == ["assistant"] * 2:
            messages[-1] = _merged(pair)
        else:
            messages.append(each)
    return messages


def _merged(replies: list[Json]) -> Json:
    if any(each["role"] != "assistant" for each in replies):
        raise ValueError("not a reply")
    calls = [call for each in replies for call in each.get("tool_calls", ())]
    text = "\n\n".join(filter(None, (each["content"] for each in replies)))
    first = replies[0] if replies else {"role": "assistant"}
    return first | {"content": text} | ({"tool_calls": calls} if calls else {})


def _item(item: Json) -> Iterator[Json]:
    if "kwargs" in item:  # LangChain's, whose class is its role
        item = {"type": item["id"][-1].removesuffix("Message")} | item["kwargs"]
    kind = str(item.get("type")).lower()
    if kind in (*_CALLS, *_RESULTS, *_THOUGHTS):
        item = {"role": "assistant", "content": [item]}
    role = _ROLES[str(item.get("role") or kind).lower()]
    content = item["parts"] if "parts" in item else item.get("content") or item.get("refusal")
    if role == "tool" and "parts" not in item:
        yield _result(item)
        return
    texts, calls = [], []
    for part in content if isinstance(content, list) else [content] * (content is not None):
        kind = part.get("type", "text") if isinstance(part, dict) else "text"
        if kind in _RESULTS:
            yield _result(part)
        elif kind in _CALLS:
            calls.append(part)
        elif kind not in _THOUGHTS:
            texts.append(_text(part))
    # LangChain has a call both among the parts and beside them.
    calls = item.get("tool_calls") or calls or filter(None, [item.get("function_call")])
    between = "" if role == "assistant" else "\n"  # citations split a reply within a sentence
    message: Json = {"role": role, "content": between.join(filter(None, texts))}
    if role == "assistant" and item.get("weight") == 0:
        message["weight"] = 0
    if calls := list(map(_tool_call, calls)):
        yield message | {"tool_calls": calls}
    elif message["content"] or (role == "user" and (texts or not content)):
        yield message


def _text(part: Any) -> str:
    if isinstance(part, str):
        return part
    if (kind := part.get("type", "text")) in _TEXTS:
        text = next(part[key] for key in ("text", "content", "refusal") if key in part)
        return "" + (text or "")  # raises for what is no text
    if any(word in kind for word in _MEDIA):
        raise UnusableError("it holds an image, audio or a file")
    raise ValueError(kind)


def _result(part: Any) -> Json:
    keys = ("response", "result", "output", "content")
    value = next((part[key] for key in keys if part.get(key) is not None), "")
    kinds = [str(at(each, "type")) for each in value] if isinstance(value, list) else [""]
    if all(kind in _TEXTS or kind.startswith(("image", "input_")) for kind in kinds) and kinds:
        value = "\n".join(map(_text, value))
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    call_id = at(part, "tool_call_id", "tool_use_id", "call_id", "id")
    return {"role": "tool", "content": text} | ({"tool_call_id": str(call_id)} if call_id else {})


def _tool_call(call: Json) -> Json:
    function = call.get("function") or call
    arguments = decoded(at(function, "arguments", "args", "input") or {})
    if not isinstance(arguments, dict):
        raise UnusableError("a tool call's arguments are no JSON object")
    function = {
        "name": "" + function["name"],
        "arguments": json.dumps(arguments, ensure_ascii=False),
    }
    call_id = at(call, "call_id", "id")
    return ({"id": str(call_id)} if call_id else {}) | {"type": "function", "function": function}


def _tool(tool: Any) -> Json | None:
    """None for a provider's own tool, such as web search."""
    function = (tool := decoded(tool)).get("function") or tool
    if not function.get("name"):
        return None
    schema = decoded(at(function, "parameters", "input_schema"))
    fields = {"name": function["name"], "description": function.get("description") or ""}
    schema = schema if isinstance(schema, dict) else {"type": "object", "properties": {}}
    return {"type": "function", "function": fields | {"parameters": schema}}
