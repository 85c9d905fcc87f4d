"""The OpenTelemetry SDK behind our spans. Imported by runners alone."""

import functools
import os
from typing import cast

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

from agl import _tracing


class _SystemIds(RandomIdGenerator):
    # The default draws from `random`, so an agent that seeds it would repeat span ids.
    def generate_span_id(self) -> int:
        return int.from_bytes(os.urandom(8)) or 1


def _provider() -> TracerProvider:
    # People set OTEL_SDK_DISABLED to silence a framework. Rewards are spans, and must still flow.
    disabled = os.environ.pop("OTEL_SDK_DISABLED", None)
    provider = TracerProvider(ALWAYS_ON, Resource({}), False, id_generator=_SystemIds())
    if disabled is not None:
        os.environ["OTEL_SDK_DISABLED"] = disabled
    return provider


_tracer = _provider().get_tracer("agl")


def start(name: str, attempt_id: str, parent: Span | None) -> Span:
    root = trace.NonRecordingSpan(trace.SpanContext(int(attempt_id, 16), 1, is_remote=True))
    return cast(Span, _tracer.start_span(name, trace.set_span_in_context(parent or root)))


class _OwnSpans(SpanProcessor):
    """Copies the spans that the agent makes with OpenTelemetry's API into its attempt."""

    def __init__(self) -> None:
        self._owners: dict[int, _tracing.OpenSpan] = {}

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        if span.context and (owner := _tracing.current_span()):
            self._owners[span.context.span_id] = owner

    def on_end(self, span: ReadableSpan) -> None:
        if span.context and (owner := self._owners.pop(span.context.span_id, None)):
            parent_id = f"{span.parent.span_id:016x}" if span.parent else owner._id
            error = None if span.status.is_ok else span.status.description or "error"
            owner._record(span, "span", parent_id, None, error)


@functools.cache
def capture_global_spans() -> None:
    """Call after the agent's import, so that a provider of its own stays in place."""
    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        trace.set_tracer_provider(_provider())
    if isinstance(provider := trace.get_tracer_provider(), TracerProvider):
        provider.add_span_processor(_OwnSpans())
