"""Takes in the spans that an agent's own code makes with OpenTelemetry."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor, TracerProvider

from agl._tracing import spans
from agl._tracing.genai import GenAIAdapter, role_of
from agl._tracing.otel import new_provider
from agl._tracing.patching import patched


class _OwnSpans(SpanProcessor):
    """Takes the spans that the agent or its framework makes with OpenTelemetry into its attempt."""

    def __init__(self) -> None:
        # Weak, since a span may never end. Its trace holds it for as long as the attempt lasts.
        self._open: WeakValueDictionary[int, spans.TracedSpan] = WeakValueDictionary()

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        self.take(span, ("span", span.name))

    def take(self, span: Span, plain: tuple[str, str] | None) -> None:
        """`plain` is the role of a span that is neither an agent's nor a tool's."""
        if not span.context or span.context.span_id in self._open:
            return
        if not (parent := spans.current_span()):
            return
        claimed = span.instrumentation_scope and any(
            isinstance(adapter, GenAIAdapter)
            and span.instrumentation_scope.name.startswith(adapter.scopes)
            for adapter in spans.adapters
        )
        role = role_of(span.name, span.attributes or {})
        if not claimed:
            reads_all = any(isinstance(each, OpenTelemetryAdapter) for each in spans.adapters)
            role = role if role and reads_all and not parent._is_claimed else plain
        if role:
            kind, name = role
            agent = name if kind == "agent" else None
            opened = spans.TracedSpan(parent._trace, name, kind, agent, parent, span)
            opened._is_claimed = opened._is_claimed if claimed else parent._is_claimed
        else:
            opened = parent  # left out of the trace: its children attach to its parent
        self._open[span.context.span_id] = opened

    def on_end(self, span: ReadableSpan) -> None:
        opened = span.context and self._open.pop(span.context.span_id, None)
        if opened and opened._otel.context == span.context:
            opened.end(None, opened._status_error)

    def current_span(self) -> spans.TracedSpan | None:
        return self._open.get(trace.get_current_span().get_span_context().span_id)


_own_spans = _OwnSpans()
spans.watchers.append(_own_spans)


class OpenTelemetryAdapter(GenAIAdapter):
    """Names agents from the GenAI or OpenInference spans that the user has switched on."""

    def install(self) -> None:
        # A processor sees only the global provider, and instrumentors are often given another.
        self._undo = contextlib.ExitStack()
        self._undo.enter_context(patched(Span, "start", _start))
        self._undo.enter_context(patched(Span, "end", _end))

    def uninstall(self) -> None:
        self._undo.close()


def _start(start: Callable[..., None], span: Span, *args: Any, **kwargs: Any) -> None:
    start(span, *args, **kwargs)
    if not (span.instrumentation_scope and span.instrumentation_scope.name == "agl"):
        _own_spans.take(span, None)


def _end(end: Callable[..., None], span: Span, *args: Any, **kwargs: Any) -> None:
    end(span, *args, **kwargs)
    _own_spans.on_end(span)


@functools.cache
def capture_global_spans() -> None:
    """Call after the agent's import, so that a provider of its own stays in place."""
    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        trace.set_tracer_provider(new_provider())
    if isinstance(provider := trace.get_tracer_provider(), TracerProvider):
        provider.add_span_processor(_own_spans)
