"""Tells which tool wrote a record, and reads its calls and scores."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from agl_command_import._records import (
    FAILED,
    Call,
    Item,
    Json,
    Span,
    at,
    decoded,
    digest,
    identifier,
    score,
    seconds,
)
from agl_command_import._spans import LANGFUSE_SWITCH, is_span, read_span

_LANGSMITH_SWITCH = "unset LANGSMITH_HIDE_INPUTS and LANGSMITH_HIDE_OUTPUTS"
_LOG_SWITCH = "log each request's messages, and its response"
Reader = Callable[[Json], Iterator[Item]]


def format_of(record: Any) -> tuple[str, Reader] | None:
    if not isinstance(record, dict):
        return None
    keys = record.keys()
    if keys >= {"info", "data"} or at(record, "trace.info"):
        return "MLflow", _mlflow
    if "run_type" in keys:
        return "LangSmith", _langsmith_run
    if keys >= {"run_id", "key"}:
        return "LangSmith", _langsmith_feedback
    if "annotator_kind" in keys:
        return "Phoenix", _phoenix_annotation
    if is_span(record):
        return "OpenTelemetry", read_span
    if "type" in keys and keys & {"traceId", "trace_id"} and keys & {"startTime", "start_time"}:
        return "Langfuse", _langfuse_observation
    if keys >= {"name", "value"} and keys & {"traceId", "trace_id", "subject"}:
        return "Langfuse", _langfuse_score
    if "id" in keys and (
        keys & {"observations", "htmlPath"} or keys >= {"timestamp", "bookmarked"}
    ):
        return "Langfuse", _langfuse_trace
    if keys & {"messages", "request"} or keys >= {"input", "response"}:
        return "chat log", _log
    return None


def _mlflow(trace: Json) -> Iterator[Item]:
    trace = decoded(trace.get("trace")) or trace  # a row of search_traces()
    info = decoded(trace["info"])
    trace_id = identifier(at(info, "trace_id", "request_id"))
    session = (at(info, "trace_metadata", "request_metadata") or {}).get("mlflow.trace.session")
    for each in info.get("assessments") or ():
        if each.get("valid") is not False and (value := at(each, "feedback.value")) is not None:
            name, id = each.get("assessment_name"), each.get("assessment_id")
            yield score(trace_id, name, value, each.get("rationale"), id)
    for record in at(trace, "data.spans") or ():
        for item in read_span(record):
            if isinstance(item, Call):
                span = dataclasses.replace(item.span, trace=trace_id, session=identifier(session))
                yield dataclasses.replace(item, span=span)


def _langsmith_run(run: Json) -> Iterator[Item]:
    # Its own `session_id` is the project's.
    names = (f"extra.metadata.{name}" for name in ("thread_id", "session_id", "conversation_id"))
    ids = map(identifier, (run.get("id"), run.get("trace_id") or run.get("id"), at(run, *names)))
    span = Span(*ids, start=seconds(run.get("start_time")))
    for name, stats in (decoded(run.get("feedback_stats")) or {}).items():
        comments = " ".join(filter(None, at(stats, "comments") or ()))
        yield score(span.id, name, at(stats, "avg"), comments)
    if run["run_type"] == "llm":
        tools, problem = at(run, "extra.invocation_params.tools"), run.get("error") and FAILED
        yield Call(span, run.get("inputs"), run.get("outputs"), _LANGSMITH_SWITCH, tools, problem)
    else:
        yield span
    for child in decoded(run.get("child_runs")) or ():
        yield from _langsmith_run(child)


def _langsmith_feedback(row: Json) -> Iterator[Item]:
    yield score(
        row["run_id"], row["key"], at(row, "score", "value"), row.get("comment"), row.get("id")
    )


def _phoenix_annotation(row: Json) -> Iterator[Item]:
    result = row.get("result") or {key.removeprefix("result."): row[key] for key in row}
    subject = at(row, "span_id", "trace_id", "session_id")
    name, value = at(row, "annotation_name", "name"), at(result, "score", "label")
    yield score(subject, name, value, result.get("explanation"), row.get("id"))


def _langfuse_observation(row: Json) -> Iterator[Item]:
    ids = row.get("id"), at(row, "traceId", "trace_id"), at(row, "sessionId", "session_id")
    span = Span(*map(identifier, ids), start=seconds(at(row, "startTime", "start_time")))
    if str(row["type"]).upper() == "GENERATION":
        problem = FAILED if row.get("level") == "ERROR" else None
        yield Call(span, row.get("input"), row.get("output"), LANGFUSE_SWITCH, problem=problem)
    else:
        yield span


def _langfuse_score(row: Json) -> Iterator[Item]:
    names = ("observationId", "observation_id", "traceId", "trace_id", "sessionId", "session_id")
    # A category's number is only its index.
    is_category = at(row, "dataType", "data_type") == "CATEGORICAL"
    value = at(row, *("stringValue", "string_value") * is_category, "value")
    yield score(
        at(row, "subject.id", *names), row["name"], value, row.get("comment"), row.get("id")
    )


def _langfuse_trace(trace: Json) -> Iterator[Item]:
    own = identifier(trace["id"])
    yield Span(own, own, identifier(at(trace, "sessionId", "session_id")))
    for key, read in {"observations": _langfuse_observation, "scores": _langfuse_score}.items():
        for each in trace.get(key) or ():
            if isinstance(each, dict):  # a list of traces has only their ids
                yield from read(each)


def _log(row: Json) -> Iterator[Item]:
    """A request with its response, or a whole conversation."""
    request = at(row, "request.body", "request") or row
    response = at(row, "response.body", "response", "reply", "completion", "output")
    response = row if row.get("choices") else response
    time = at(row, "timestamp", "startTime", "start_time", "created", "response.created")
    session = identifier(at(row, "session_id", "conversation_id", "thread_id"))
    span = Span(digest(row).hex(), None, session, seconds(time))
    if (value := at(row, "score", "reward", "rating")) is not None or row.get("feedback"):
        yield score(span.id, "score", value, row.get("feedback"))
    problem = FAILED if row.get("error") or at(response, "error") else None
    is_transcript = not (response or row.keys() & {"request", "response"})
    yield Call(span, request, response, _LOG_SWITCH, None, problem, is_transcript)
