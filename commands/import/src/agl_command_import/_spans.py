"""Reads OpenTelemetry spans: as OTLP JSON, as the SDK prints them, or as Phoenix exports them."""

from collections.abc import Iterator
from typing import Any

from agl_command_import._records import (
    FAILED,
    Call,
    Item,
    Json,
    Span,
    at,
    decoded,
    identifier,
    score,
    seconds,
)

LANGFUSE_SWITCH = "pass `input` and `output` to Langfuse's generations, and check its `mask`"
_MLFLOW_SWITCH = "call MLflow's autolog(), or set the inputs and outputs of its spans"
_GENAI_SWITCH = (
    "set OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=SPAN_ONLY and "
    "OTEL_SEMCONV_STABILITY_OPT_IN=gen_ai_latest_experimental"
)
_OPENINFERENCE_SWITCH = "unset OPENINFERENCE_HIDE_INPUTS, OPENINFERENCE_HIDE_OUTPUTS and their like"
_DROPPED = "its span lost attributes: raise OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT"


def is_span(record: Json) -> bool:
    has_id = {"spanId", "span_id", "context", "context.span_id"} & record.keys()
    return bool(has_id) and any(key.startswith(("attributes", "startTimeUnix")) for key in record)


def read_span(record: Json) -> Iterator[Item]:
    record = _nested(record)
    attributes = _attributes(record.get("attributes"))
    span = Span(
        identifier(at(record, "spanId", "span_id", "context.span_id")),
        identifier(at(record, "traceId", "trace_id", "context.trace_id")),
        identifier(at(attributes, "session.id", "gen_ai.conversation.id")),
        seconds(at(record, "startTimeUnixNano", "start_time_unix_nano", "start_time")),
    )
    events = [_attributes(each.get("attributes")) for each in record.get("events") or ()]
    for result in filter(None, (at(each, "gen_ai.evaluation") for each in (attributes, *events))):
        value = at(result, "score.value", "score.label")
        yield score(span.id, result.get("name"), value, result.get("explanation"))
    yield _call(record, attributes, span) or span


def _call(record: Json, attributes: Json, span: Span) -> Call | None:
    status = at(record, "status.code", "status.status_code", "status_code")
    problem = FAILED if status == 2 or "ERROR" in str(status) else None
    if at(attributes, "mlflow.spanType") in ("CHAT_MODEL", "LLM", '"CHAT_MODEL"', '"LLM"'):
        own = attributes["mlflow"]
        request, response = own.get("spanInputs"), own.get("spanOutputs")
        return Call(span, request, response, _MLFLOW_SWITCH, at(own, "chat.tools"), problem)
    if at(attributes, "langfuse.observation.type") == "generation":
        own = attributes["langfuse"]["observation"]
        problem = FAILED if own.get("level") == "ERROR" else problem
        return Call(span, own.get("input"), own.get("output"), LANGFUSE_SWITCH, problem=problem)
    if "LLM" in (at(attributes, "openinference.span.kind"), record.get("span_kind")):
        if int(record.get("droppedAttributesCount") or 0):
            problem = problem or _DROPPED
        return Call(span, *_openinference(attributes), _OPENINFERENCE_SWITCH, problem=problem)
    if at(attributes, "gen_ai.operation.name") in ("chat", "generate_content", "text_completion"):
        return Call(span, *_genai(attributes["gen_ai"]), _GENAI_SWITCH, problem=problem)
    return None


def _genai(own: Json) -> tuple[Json, Json]:
    request = {
        "messages": at(own, "input.messages"),
        "system": decoded(own.get("system_instructions")),
        "tools": at(own, "tool.definitions"),
        "previous_response_id": at(own, "request.previous_response.id"),
    }
    choices = decoded(at(own, "output.messages"))
    return request, {"choices": choices, "id": at(own, "response.id")}


def _openinference(attributes: Json) -> tuple[Json, Json]:
    def listed(value: Any, key: str) -> list[Json]:
        if isinstance(value := decoded(value), dict):
            if set(value) != set(map(str, range(len(value)))):
                raise ValueError("a gap in the indices")
            value = [value[str(index)] for index in range(len(value))]
        return [_nested(each)[key] for each in value or ()]

    def messages(side: str) -> list[Json]:
        return [
            each
            | {
                "content": each.get("content") or listed(each.get("contents"), "message_content"),
                "tool_calls": listed(each.get("tool_calls"), "tool_call"),
            }
            for each in listed(at(attributes, f"llm.{side}_messages"), "message")
        ]

    request = {
        "messages": messages("input"),
        "tools": [each["json_schema"] for each in listed(at(attributes, "llm.tools"), "tool")],
        "previous_response_id": at(attributes, "llm.invocation_parameters.previous_response_id"),
    }
    response = {
        "output": messages("output"),
        "finish_reason": at(attributes, "llm.finish_reason"),
        "id": at(attributes, "output.value.id"),
    }
    return request, response


def _attributes(given: Any) -> Json:
    return _nested(_pairs(given) if isinstance(given := decoded(given), list) else given or {})


def _nested(flat: Json) -> Json:
    """Turns {"a.b": 1} into {"a": {"b": 1}}."""
    tree: Json = {}
    for key, value in flat.items():
        if value is None:  # a table has every column for every row
            continue
        *path, last = key.split(".")
        branch = tree
        for name in path:
            if not isinstance(branch.get(name), dict):
                branch[name] = {}
            branch = branch[name]
        branch.setdefault(last, value)
    return tree


def _pairs(pairs: list[Json] | None) -> Json:
    return {pair["key"]: _value(pair.get("value") or {}) for pair in pairs or ()}


def _value(typed: Json) -> Any:
    kind, value = next(((k, v) for k, v in typed.items() if v is not None), ("", None))
    if value is not None and kind.startswith("array"):
        return list(map(_value, value.get("values") or ()))
    if value is not None and kind.startswith("kvlist"):
        return _pairs(value.get("values"))
    return int(value) if value is not None and kind.startswith("int") else value
