"""The server's OpenAPI document, built from the models that check its requests."""

import inspect
from collections.abc import Sequence
from importlib import metadata
from typing import Any

from pydantic import TypeAdapter

from agl.serving import AddsRoutes, ServerProtocol

Json = dict[str, Any]


def _object(**properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _array(items: Json) -> Json:
    return {"type": "array", "items": items}


_TEXT = {"type": "string"}
_ERROR = _object(error=_object(message=_TEXT, code={"type": ["string", "integer"]}))
_SPAN = _object(
    spanId={"type": "string", "pattern": "^[0-9a-fA-F]{16}$"},
    name=_TEXT,
    attributes=_array(_object(key=_TEXT, value={"type": "object"})),
)
_EXPORT = _object(resourceSpans=_array(_object(scopeSpans=_array(_object(spans=_array(_SPAN))))))


def document(extensions: Sequence[AddsRoutes]) -> Json:
    added = [each for extension in extensions for each in extension.operations()]
    adapters = {path: TypeAdapter(body) for path, body in ServerProtocol.model_routes.items()}
    adapters |= {path: TypeAdapter(body) for path, _, body in added if body}
    for method in ServerProtocol.store_methods:
        adapters[method] = TypeAdapter(ServerProtocol.arguments_of(method))
        adapters[f"{method} result"] = ServerProtocol.result_of(method)
    found, definitions = TypeAdapter.json_schemas(
        [(name, "validation", adapter) for name, adapter in adapters.items()],
        ref_template="#/components/schemas/{model}",
    )
    schemas = {name: schema for (name, _), schema in found.items()}
    paths = {
        path: _operation(inspect.getdoc(body) or "", "attemptKey", schemas[path])
        for path, body in ServerProtocol.model_routes.items()
    }
    for route in [path for path in paths if "{model:.+}" in path]:
        model = {"name": "model", "in": "path", "required": True, "schema": _TEXT}
        operation = paths.pop(route)["post"] | {"parameters": [model]}
        paths[route.replace(":.+", "")] = {"post": operation}
    for path, about, body in added:
        paths[path] = paths.get(path, {}) | _operation(about, "token", body and schemas[path])
    for method, function in ServerProtocol.store_methods.items():
        about = inspect.getdoc(function) or f"The store's {method}."
        result = _object(result=schemas[f"{method} result"])
        paths[ServerProtocol.store_prefix + method] = _operation(
            about, "token", schemas[method], result
        )
    paths |= {
        "/v1/models": _operation("The model of this attempt", "attemptKey"),
        ServerProtocol.traces_route: _operation(
            "OTLP traces, as JSON or protobuf", "attemptKey", _EXPORT
        ),
        ServerProtocol.trainer_route: _operation(
            "A trainer's WebSocket, with `run` and `queue`", "token"
        ),
        "/metrics": _operation("Prometheus's text format", "token"),
        "/health": _operation("Whether the process is up", None),
        "/openapi.json": _operation("This document", None),
    }
    bearer = {"type": "http", "scheme": "bearer"}
    return {
        "openapi": "3.1.0",
        "info": {"title": "AGL", "version": metadata.version("agl-core")},
        "paths": paths,
        "components": {
            "schemas": definitions["$defs"],
            "securitySchemes": {
                "token": bearer | {"description": "The server's token, if it has one"},
                "attemptKey": bearer | {"description": "The key of a running attempt"},
            },
        },
    }


def _operation(
    about: str, key: str | None, body: Json | None = None, result: Json | None = None
) -> Json:
    def as_json(schema: Json) -> Json:
        return {"content": {"application/json": {"schema": schema}}}

    operation: Json = {
        "description": about,
        "security": [{key: []}] if key else [],
        "responses": {
            "200": {"description": "Done"} | (as_json(result) if result else {}),
            "4XX": {"description": "Refused"} | as_json(_ERROR),
            "503": {"description": "The database or the trainer is away"} | as_json(_ERROR),
        },
    }
    if body is None:
        return {"get": operation}
    return {"post": operation | {"requestBody": {"required": True} | as_json(body)}}
