"""The OpenTelemetry SDK behind our spans. Imported by runners alone."""

import functools
import os
from typing import cast
from weakref import WeakValueDictionary

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

from agl import _tracing
from agl._genai import GenAIAdapter, role_of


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
    """Takes the spans that the agent or its framework makes with OpenTelemetry into its attempt."""

    def __init__(self) -> None:
        # Weak, since a span may never end. Its trace holds it for as long as the attempt lasts.
        self._open: WeakValueDictionary[int, _tracing.OpenSpan] = WeakValueDictionary()

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        if not (span.context and (parent := _tracing.current_span())):
            return
        claimed = span.instrumentation_scope and any(
            isinstance(adapter, GenAIAdapter)
            and span.instrumentation_scope.name.startswith(adapter.scopes)
            for adapter in _tracing.adapters
        )
        role = role_of(span.name, span.attributes or {}) if claimed else ("span", span.name)
        if role:
            kind, name = role
            agent = name if kind == "agent" else None
            opened = _tracing.OpenSpan(parent._trace, name, kind, agent, parent, span)
        else:
            opened = parent  # left out of the trace, but what runs inside must find its way
        self._open[span.context.span_id] = opened

    def on_end(self, span: ReadableSpan) -> None:
        opened = span.context and self._open.pop(span.context.span_id, None)
        if opened and opened._otel.context == span.context:
            opened._record(None, None if span.status.is_ok else span.status.description or "error")

    def current(self) -> _tracing.OpenSpan | None:
        return self._open.get(trace.get_current_span().get_span_context().span_id)


_own_spans = _OwnSpans()
current_span = _own_spans.current


@functools.cache
def capture_global_spans() -> None:
    """Call after the agent's import, so that a provider of its own stays in place."""
    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        trace.set_tracer_provider(_provider())
    if isinstance(provider := trace.get_tracer_provider(), TracerProvider):
        provider.add_span_processor(_own_spans)
