"""Takes spans and rewards from any OpenTelemetry SDK. The attempt's key says whose they are."""

import base64
import contextlib
import json
import re
from collections.abc import AsyncIterator
from typing import Any

from aiohttp import web

from agl._contracts.errors import AGLError, RequestError, StaleAttemptError, UsageError
from agl._contracts.images import store_span_images
from agl._contracts.outcomes import as_number
from agl._contracts.rollouts import Claim
from agl._contracts.store import RunnerStore
from agl._contracts.trajectories import Span
from agl._gateway import http
from agl._gateway.bodies import MAX_CALL_BYTES, check_json_limits, read_body
from agl._tracing.genai import role_of
from agl._tracing.spans import storable

ROUTE = "/v1/traces"
_PROTOBUF = "application/x-protobuf"
_EXTRA = "pip install grpcio opentelemetry-proto"


async def over_http(store: RunnerStore, request: web.Request) -> web.Response:
    claim = await http.authorize(store, http.keys_of(request))
    binary = request.content_type == _PROTOBUF
    await _receive(store, claim, await read_body(request), binary=binary)
    return web.Response(body=b"", content_type=_PROTOBUF) if binary else web.json_response({})


@contextlib.asynccontextmanager
async def over_grpc(store: RunnerStore, host: str, port: int) -> AsyncIterator[int]:
    """Yields the port."""
    try:
        import grpc
    except ImportError:
        raise UsageError(f"OTLP over gRPC needs more packages: {_EXTRA}") from None

    async def export(body: bytes, context: Any) -> bytes:
        bearer = dict(context.invocation_metadata()).get("authorization", "")
        try:
            claim = await http.authorize(store, [bearer.partition(" ")[2]])
            await _receive(store, claim, body, binary=True)
        except AGLError as error:
            status = 401 if isinstance(error, StaleAttemptError) else getattr(error, "status", 503)
            codes = {401: grpc.StatusCode.UNAUTHENTICATED, 503: grpc.StatusCode.UNAVAILABLE}
            await context.abort(codes.get(status, grpc.StatusCode.INVALID_ARGUMENT), str(error))
        return b""

    service = "opentelemetry.proto.collector.trace.v1.TraceService"
    methods = {"Export": grpc.unary_unary_rpc_method_handler(export)}
    options = [("grpc.max_receive_message_length", MAX_CALL_BYTES), ("grpc.so_reuseport", 0)]
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler(service, methods)], options=options
    )
    try:
        port = server.add_insecure_port(f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
    except RuntimeError:
        raise UsageError(
            f"cannot listen on {host} port {port}: choose another --grpc-port"
        ) from None
    await server.start()
    try:
        yield port
    finally:
        await server.stop(1)


async def _receive(store: RunnerStore, claim: Claim, body: bytes, *, binary: bool) -> None:
    try:
        export = _from_protobuf(body) if binary else json.loads(check_json_limits(body))
        spans = [
            _span(claim, fields, binary)
            for resource in export.get("resourceSpans") or ()
            for scope in resource.get("scopeSpans") or ()
            for fields in scope.get("spans") or ()
        ]
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        raise RequestError("the body is no OTLP trace export") from None
    await store.add_spans(claim.attempt.id, await store_span_images(store, spans))


def _from_protobuf(body: bytes) -> dict[str, Any]:
    try:
        from google.protobuf import json_format, message
        from opentelemetry.proto.collector.trace.v1 import trace_service_pb2
    except ImportError:
        raise RequestError(f"send OTLP as JSON, or beside AGL run {_EXTRA}", status=415) from None
    try:
        export = trace_service_pb2.ExportTraceServiceRequest.FromString(body)
    except message.DecodeError as error:
        raise ValueError from error
    return json_format.MessageToDict(export, use_integers_for_enums=True)


def _span(claim: Claim, fields: dict[str, Any], binary: bool) -> Span:
    def identifier(text: str) -> str:
        text = base64.b64decode(text).hex() if binary else text.lower()
        if not re.fullmatch("[0-9a-f]{16}", text):
            raise ValueError(text)
        return text

    attributes = _mapping(fields.get("attributes"))
    # Only these kinds: tokens to train on come from the gateway alone.
    kind, name = role_of(str(fields.get("name", "")), attributes) or (
        "span",
        fields.get("name", ""),
    )
    if "agl.reward" in attributes:
        kind, named = "reward", attributes.get("agl.agent")
        attributes |= {"value": as_number(attributes["agl.reward"]), "agent": named and str(named)}
        attributes["feedback"] = attributes.get("agl.feedback")
    elif name == "agl.fatal":  # from a process that the agent started
        kind = "fatal"
    status = fields.get("status") or {}
    failed = status.get("code") in (2, "STATUS_CODE_ERROR")
    name, error = storable([str(name), str(status.get("message") or "error")], claim.key)
    return Span(
        id=identifier(fields["spanId"]),
        attempt_id=claim.attempt.id,
        name=name,
        kind=kind,
        start=int(fields.get("startTimeUnixNano", 0)) / 1e9,
        end=int(fields.get("endTimeUnixNano", 0)) / 1e9,
        parent_id=identifier(fields["parentSpanId"]) if fields.get("parentSpanId") else None,
        agent=name if kind == "agent" else None,
        attributes={key: storable(value, claim.key) for key, value in attributes.items()},
        error=error if failed else None,
    )


def _mapping(pairs: list[dict[str, Any]] | None) -> dict[str, Any]:
    return {str(pair["key"]): _value(pair.get("value") or {}) for pair in pairs or ()}


def _value(typed: dict[str, Any]) -> Any:
    for kind, value in typed.items():
        if kind == "arrayValue":
            return [_value(item) for item in value.get("values") or ()]
        if kind == "kvlistValue":
            return _mapping(value.get("values"))
        return {"intValue": int, "doubleValue": float}.get(kind, lambda same: same)(value)
    return None
