"""The JSON schema or grammar for a request with structured output or a forced tool call."""

import json
from typing import Any

from agl.plugin import ChatRequest, RequestError
from agl_renderer import _extra_fields
from agl_renderer._json_calls import JsonCalls
from agl_renderer._lark import JSON_LAYOUT, Lark, Schema, either
from agl_renderer._template import Template
from agl_renderer._thinking import ThinkingState

LARK = "x-lark"
"""A schema with this key holds a Lark grammar, for replies that JSON Schema cannot describe."""


def structured_outputs(schema: Schema) -> dict[str, Any]:
    """A prompt's schema as vLLM takes it."""
    if LARK in schema:
        return {"grammar": schema[LARK]}
    return {"json": schema | {"x-guidance": JSON_LAYOUT}}


def forces_call(request: ChatRequest) -> bool:
    return request.tool_choice not in ("auto", "none")


def reply_schema(request: ChatRequest, template: Template, thought: ThinkingState) -> Schema | None:
    """A JSON schema where one will do, and otherwise a grammar."""
    tools = _allowed_tools(request)
    kind, form = (None, None) if forces_call(request) else _requested_format(request)
    if not (kind or forces_call(request)):
        return None
    calls = template.calls
    if thought == "off" and kind in ("json", None) and (not tools or isinstance(calls, JsonCalls)):
        key = calls.arguments_key if isinstance(calls, JsonCalls) else ""
        choices = [_call_schema(name, parameters, key) for name, parameters in tools.items()]
        return _any_of([form, *choices] if form else choices)
    lark, thinking = Lark(template.added_tokens), template.thinking
    # A response format must not rule out a tool call.
    choices = [calls.grammar(lark, name, parameters) for name, parameters in tools.items()]
    if kind:
        mark = lark.text(thinking.format.answer) if thinking else ""
        choices.append(f"{mark} {_format_grammar(lark, kind, form)}")
    before = ""
    if thinking and thought != "off":
        before = rf"{lark.until(thinking.closer)} /\n\n?/?"
        if thought == "optional":
            before = rf"(/\n/? {lark.text(thinking.opener)} {before})?"
    return {LARK: lark.grammar(f"{before} {either(choices)}")}


def _allowed_tools(request: ChatRequest) -> dict[str, Schema]:
    functions = [tool["function"] for tool in request.tools if request.tool_choice != "none"]
    if isinstance(request.tool_choice, dict):
        functions = [f for f in functions if f["name"] == request.tool_choice["function"]["name"]]
    if forces_call(request) and not functions:
        raise RequestError("tool_choice asks for a tool that is not in `tools`")
    tools = {}
    for function in functions:
        parameters = function.get("parameters") or {"type": "object", "properties": {}}
        if not isinstance(parameters, dict):
            raise RequestError(f"the parameters of tool {function['name']!r} must be a JSON schema")
        tools[function["name"]] = {"additionalProperties": False, **parameters}
    return tools


def _requested_format(request: ChatRequest) -> tuple[str | None, Any]:
    wanted = request.response_format or {"type": "text"}
    if wanted["type"] != "text":
        return "json", (wanted.get("json_schema") or {}).get("schema") or {"type": "object"}
    kind, form = _extra_fields.constraint(request) or (None, None)
    if kind == "json" and isinstance(form, str):
        try:
            form = json.loads(form)
        except ValueError as error:
            raise RequestError(f"the JSON schema is not valid JSON: {error}") from None
    if kind and not isinstance(form, shape := {"json": dict, "choice": list, "regex": str}[kind]):
        raise RequestError(f"a constraint of the kind `{kind}` must be a {shape.__name__}")
    return kind, form


def _format_grammar(lark: Lark, kind: str, form: Any) -> str:
    if kind == "choice":
        return either([json.dumps(str(choice)) for choice in form])
    return lark.regex(form) if kind == "regex" else lark.json(form)


def _call_schema(name: str, parameters: Schema, key: str) -> Schema:
    return {
        "type": "object",
        "properties": {"name": {"const": name}, key: _relocated(parameters, f"/properties/{key}")},
        "required": ["name", key],
        "additionalProperties": False,
    }


def _any_of(schemas: list[Schema]) -> Schema:
    if len(schemas) == 1:
        return schemas[0]
    return {"anyOf": [_relocated(schema, f"/anyOf/{i}") for i, schema in enumerate(schemas)]}


def _relocated(node: Any, pointer: str) -> Any:
    """Rewrites each `$ref`, so that the schema can be nested at `pointer` inside another."""
    if isinstance(node, list):
        return [_relocated(item, pointer) for item in node]
    if not isinstance(node, dict):
        return node
    moved = {key: _relocated(value, pointer) for key, value in node.items()}
    if isinstance(reference := node.get("$ref"), str) and reference.startswith("#"):
        moved["$ref"] = f"#{pointer}{reference[1:]}"
    return moved
