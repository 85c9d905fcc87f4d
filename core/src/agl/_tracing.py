"""Ties OpenTelemetry spans to the attempt whose code made them."""

import contextlib
import json
import threading
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from agl._errors import describe
from agl._types import LLM, Span

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import ReadableSpan

    from agl._interfaces import Adapter

_MAX_BUFFERED = 1000

_current: ContextVar["OpenSpan | None"] = ContextVar("agl_span", default=None)
adapters: list["Adapter"] = []


class Trace:
    """The spans of one attempt that are not yet in the store."""

    def __init__(self, attempt_id: str, llm: LLM) -> None:
        self.attempt_id = attempt_id
        self.llm = llm
        self.rewards: list[tuple[Any, str | None]] = []
        """Each emitted (value, agent), unchecked."""
        self._spans: list[Span] = []
        self._closed = False
        self._room = threading.Condition()

    def add(self, span: Span) -> None:
        """Waits while the store is behind."""
        with self._room:
            self._room.wait_for(lambda: self._closed or len(self._spans) < _MAX_BUFFERED)
            if not self._closed:
                self._spans.append(span)

    def take(self, *, close: bool = False) -> list[Span]:
        with self._room:
            spans, self._spans = self._spans, []
            self._closed |= close
            self._room.notify_all()
        return spans


class OpenSpan:
    """A span that has started. Its agent is its parent's, unless it names its own."""

    def __init__(
        self, trace: Trace, name: str, kind: str, agent: str | None, parent: "OpenSpan | None"
    ) -> None:
        from agl import _otel

        self._trace = trace
        self._kind = kind
        self._agent = agent or (parent._agent if parent else None)
        self._parent_id = parent._id if parent else None
        self._otel = _otel.start(name, trace.attempt_id, parent._otel if parent else None)
        self._id = f"{self._otel.get_span_context().span_id:016x}"

    def end(
        self, attributes: Mapping[str, Any] | None = None, error: BaseException | None = None
    ) -> None:
        """Attribute values that are not JSON are stored as their repr."""
        self._otel.end()
        self._record(self._otel, self._kind, self._parent_id, attributes, error and describe(error))

    def _record(
        self,
        ended: "ReadableSpan",
        kind: str,
        parent_id: str | None,
        attributes: Mapping[str, Any] | None,
        error: str | None,
    ) -> None:
        assert ended.context and ended.start_time and ended.end_time
        values = {**(ended.attributes or {}), **(attributes or {})}
        key = self._trace.llm.api_key
        span = Span(
            id=f"{ended.context.span_id:016x}",
            attempt_id=self._trace.attempt_id,
            name=ended.name,
            kind=kind,
            start=ended.start_time / 1e9,
            end=ended.end_time / 1e9,
            parent_id=parent_id,
            agent=self._agent,
            attributes={k: json.loads(redact(_to_json(v), key)) for k, v in values.items()},
            error=error and redact(error, key),
        )
        self._trace.add(span)


def redact(text: str, key: str) -> str:
    return text.replace(key, "[key]")


def _to_json(value: Any) -> str:
    try:
        return json.dumps(value, default=repr, allow_nan=False)
    except (TypeError, ValueError):  # a cycle, a NaN or a key that is not text
        return json.dumps(repr(value))


def current_span() -> OpenSpan | None:
    """The innermost span around the calling code, whether ours or an adapter's."""
    own = _current.get()
    if own is None:
        return None
    spans = [own, *(adapter.current_span() for adapter in adapters)]
    return max(
        (span for span in spans if span and span._trace is own._trace),
        key=lambda span: span._otel.start_time or 0,
    )


def start_span(
    name: str, kind: str = "span", *, agent: str | None = None, parent: OpenSpan | None = None
) -> OpenSpan | None:
    """Start a span under `parent`, or else under the current one. None outside a rollout."""
    parent = parent or current_span()
    return parent and OpenSpan(parent._trace, name, kind, agent, parent)


@contextlib.contextmanager
def inside(span: OpenSpan | None) -> Iterator[None]:
    """Make a span current, and end it on the way out."""
    if span is None:
        yield
        return
    from opentelemetry.trace import use_span

    token = _current.set(span)
    failure = None
    try:
        with use_span(span._otel, record_exception=False):
            yield
    except BaseException as error:
        failure = error
        raise
    finally:
        _current.reset(token)
        span.end(error=failure)
