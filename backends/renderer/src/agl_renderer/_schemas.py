"""The JSON schema that a reply must follow, when the request asks for JSON or forces a call."""

from typing import Any

from agl.plugin import ChatRequest, RequestError

Schema = dict[str, Any]

# For llguidance. Free whitespace lets a small model fill its whole reply with blanks.
JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
LARK = "x-lark"
"""A schema with this key is a grammar in llguidance's Lark, since it covers more than JSON."""


def structured_outputs(schema: Schema) -> dict[str, Any]:
    """A prompt's schema as vLLM takes it."""
    if LARK in schema:
        return {"grammar": schema[LARK]}
    return {"json": schema | {"x-guidance": JSON_LAYOUT}}


def forces_call(request: ChatRequest) -> bool:
    return request.tool_choice not in ("auto", "none")


def reply_schema(request: ChatRequest, arguments_key: str) -> Schema | None:
    functions = [tool["function"] for tool in request.tools if request.tool_choice != "none"]
    if isinstance(request.tool_choice, dict):
        functions = [f for f in functions if f["name"] == request.tool_choice["function"]["name"]]
    calls = [_call_schema(function, arguments_key) for function in functions]
    if forces_call(request):
        if not calls:
            raise RequestError("tool_choice asks for a tool that is not in `tools`")
        return _any_of(calls)
    wanted = request.response_format or {"type": "text"}
    if wanted["type"] == "text":
        return None
    schema = (wanted.get("json_schema") or {}).get("schema") or {"type": "object"}
    return _any_of([schema, *calls])  # asking for JSON must not rule out the tools


def _call_schema(function: dict[str, Any], key: str) -> Schema:
    parameters = function.get("parameters") or {"type": "object", "properties": {}}
    if not isinstance(parameters, dict):
        raise RequestError(f"the parameters of tool {function['name']!r} must be a JSON schema")
    closed = {"additionalProperties": False, **parameters}
    return {
        "type": "object",
        "properties": {
            "name": {"const": function["name"]},
            key: _moved(closed, f"/properties/{key}"),
        },
        "required": ["name", key],
        "additionalProperties": False,
    }


def _any_of(schemas: list[Schema]) -> Schema:
    if len(schemas) == 1:
        return schemas[0]
    return {"anyOf": [_moved(schema, f"/anyOf/{i}") for i, schema in enumerate(schemas)]}


def _moved(node: Any, pointer: str) -> Any:
    """The schema with its references mended for a place at `pointer` inside another."""
    if isinstance(node, list):
        return [_moved(item, pointer) for item in node]
    if not isinstance(node, dict):
        return node
    moved = {key: _moved(value, pointer) for key, value in node.items()}
    if isinstance(reference := node.get("$ref"), str) and reference.startswith("#"):
        moved["$ref"] = f"#{pointer}{reference[1:]}"
    return moved
