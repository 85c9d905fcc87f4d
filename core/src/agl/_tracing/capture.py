"""Takes in the spans that an agent's own code makes with OpenTelemetry."""

import functools
from weakref import WeakValueDictionary

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor, TracerProvider

from agl._tracing import spans
from agl._tracing.genai import GenAIAdapter, role_of
from agl._tracing.otel import new_provider


class _OwnSpans(SpanProcessor):
    """Takes the spans that the agent or its framework makes with OpenTelemetry into its attempt."""

    def __init__(self) -> None:
        # Weak, since a span may never end. Its trace holds it for as long as the attempt lasts.
        self._open: WeakValueDictionary[int, spans.TracedSpan] = WeakValueDictionary()

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        if not (span.context and (parent := spans.current_span())):
            return
        claimed = span.instrumentation_scope and any(
            isinstance(adapter, GenAIAdapter)
            and span.instrumentation_scope.name.startswith(adapter.scopes)
            for adapter in spans.adapters
        )
        role = role_of(span.name, span.attributes or {}) if claimed else ("span", span.name)
        if role:
            kind, name = role
            agent = name if kind == "agent" else None
            opened = spans.TracedSpan(parent._trace, name, kind, agent, parent, span)
        else:
            opened = parent  # left out of the trace: its children attach to its parent
        self._open[span.context.span_id] = opened

    def on_end(self, span: ReadableSpan) -> None:
        opened = span.context and self._open.pop(span.context.span_id, None)
        if opened and opened._otel.context == span.context:
            opened.end(None, None if span.status.is_ok else span.status.description or "error")

    def current_span(self) -> spans.TracedSpan | None:
        return self._open.get(trace.get_current_span().get_span_context().span_id)


_own_spans = _OwnSpans()
spans.watchers.append(_own_spans)


@functools.cache
def capture_global_spans() -> None:
    """Call after the agent's import, so that a provider of its own stays in place."""
    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        trace.set_tracer_provider(new_provider())
    if isinstance(provider := trace.get_tracer_provider(), TracerProvider):
        provider.add_span_processor(_own_spans)
