"""Turns the Agents SDK's spans into AGL's."""

from typing import Any
from weakref import WeakValueDictionary

from agents import tracing
from agents.tracing.provider import DefaultTraceProvider

from agl.plugin import OpenSpan, start_span


class _Provider(DefaultTraceProvider):
    """Always on, and for us alone.

    People switch tracing off to keep their data from OpenAI, and the calls still need their names.
    """

    def __init__(self, processor: tracing.TracingProcessor) -> None:
        super().__init__()
        super().set_disabled(False)
        super().set_processors([processor])

    def create_trace(self, *args: Any, **kwargs: Any) -> tracing.Trace:
        return super().create_trace(*args, **kwargs | {"disabled": False})

    def create_span(self, *args: Any, **kwargs: Any) -> tracing.Span[Any]:
        return super().create_span(*args, **kwargs | {"disabled": False})

    def _ignore(self, *args: Any, **kwargs: Any) -> None:
        pass

    set_disabled = set_processors = register_processor = _ignore


class Tracer(tracing.TracingProcessor):
    def __init__(self) -> None:
        # For each of the SDK's spans, its own or else the nearest above it.
        self._spans: WeakValueDictionary[str, OpenSpan] = WeakValueDictionary()
        self._replaced = tracing.get_trace_provider()
        tracing.set_trace_provider(_Provider(self))

    def close(self) -> None:
        tracing.set_trace_provider(self._replaced)

    def current_span(self) -> OpenSpan | None:
        span = tracing.get_current_span()
        return span and self._spans.get(span.span_id)

    def on_span_start(self, span: tracing.Span[Any]) -> None:
        data = span.span_data
        if isinstance(data, tracing.AgentSpanData):
            opened = start_span(data.name, "agent", agent=data.name)
        elif isinstance(data, tracing.FunctionSpanData):
            opened = start_span(data.name, "tool")
        elif isinstance(data, tracing.HandoffSpanData):
            opened = start_span("handoff")
        else:
            opened = self.current_span()
        if opened:
            self._spans[span.span_id] = opened

    def on_span_end(self, span: tracing.Span[Any]) -> None:
        opened, data = self._spans.pop(span.span_id, None), span.span_data
        ours = (tracing.AgentSpanData, tracing.FunctionSpanData, tracing.HandoffSpanData)
        if opened and isinstance(data, ours):
            error = span.error and f"{span.error['message']} {span.error['data'] or ''}".strip()
            opened.end(data.export(), error)

    def _ignore(self, *args: Any, **kwargs: Any) -> None:
        pass

    on_trace_start = on_trace_end = shutdown = force_flush = _ignore
