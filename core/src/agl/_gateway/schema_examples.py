"""The simplest value that fits a JSON schema."""

import math
from typing import Any

_MAX_DEPTH = 20
_FORMATS = {
    "date": "2000-01-01",
    "date-time": "2000-01-01T00:00:00Z",
    "time": "00:00:00",
    "email": "someone@example.com",
    "uri": "https://example.com",
    "uuid": "00000000-0000-4000-8000-000000000000",
}


def example(schema: Any, text: str, root: Any = None, depth: int = 0) -> Any:
    """Free strings are `text`. Patterns are not honoured."""
    if not isinstance(schema, dict) or depth > _MAX_DEPTH:
        return None
    root = root or schema

    def of(inner: Any) -> Any:
        return example(inner, text, root, depth + 1)

    if "$ref" in schema:
        target = root
        for key in schema["$ref"].split("/")[1:]:
            target = target.get(key, {})
        return of(target)
    if "const" in schema or "enum" in schema:
        return schema["const"] if "const" in schema else schema["enum"][0]
    for key in ("anyOf", "oneOf", "allOf"):
        if options := schema.get(key):
            return None if {"type": "null"} in options else of(options[0])
    kind = schema.get("type", "object")
    match kind[0] if isinstance(kind, list) else kind:
        case "object":
            properties = schema.get("properties", {})
            return {name: of(properties.get(name)) for name in schema.get("required", properties)}
        case "array":
            fixed = [of(item) for item in schema.get("prefixItems", ())]
            return fixed + [of(schema.get("items"))] * (schema.get("minItems", 0) - len(fixed))
        case "string":
            free = text.ljust(schema.get("minLength", 0), ".")[: schema.get("maxLength")]
            return _FORMATS.get(schema.get("format", ""), free)
        case "integer" | "number":
            return _number(schema)
        case "boolean":
            return True
    return None


def _number(schema: dict[str, Any]) -> float:
    low = schema.get("minimum", schema.get("exclusiveMinimum", -math.inf))
    high = schema.get("maximum", schema.get("exclusiveMaximum", math.inf))
    if low < 1 < high:
        return 1
    middle = (low + high) / 2
    if math.isinf(middle):
        return math.floor(low) + 1 if middle > 0 else math.ceil(high) - 1
    return math.floor(middle) if schema["type"] == "integer" else middle
