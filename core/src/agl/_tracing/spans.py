"""Ties OpenTelemetry spans to the attempt whose code made them."""

import contextlib
import json
import math
import os
import threading
import time
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, cast
from weakref import WeakValueDictionary

from agl._contracts.adapter import Adapter, OpenSpan
from agl._contracts.chat import LLM
from agl._contracts.errors import describe
from agl._contracts.images import length_without_images
from agl._contracts.masking import masked_text
from agl._contracts.nesting import MAX_DEPTH, nests_deeper
from agl._contracts.trajectories import Span

if TYPE_CHECKING:
    from subprocess import Popen

    from opentelemetry.sdk.trace import Span as SDKSpan

_MAX_BUFFERED = 1000
_MAX_VALUE = 2**20

_current: ContextVar["TracedSpan | None"] = ContextVar("agl_span", default=None)
adapters: list[Adapter] = []
watchers: list[Any] = []
"""Sources of spans besides adapters. Each has a `current_span` method."""
warnings: set[str] = set()
"""For the run's own log. They travel as spans of the next attempt to end."""
traces: WeakValueDictionary[str, "Trace"] = WeakValueDictionary()


class Trace:
    """The spans of one attempt that are not yet in the store."""

    def __init__(self, attempt_id: str, llm: LLM) -> None:
        self.attempt_id = attempt_id
        self.llm = llm
        self.rewards: list[tuple[Any, str | None]] = []
        """Each emitted (value, agent), unchecked."""
        self.open: dict[str, TracedSpan] = {}
        self.closed = False
        self.pid = os.getpid()
        """The runner's. A process that the agent starts has only a copy of the trace."""
        self.children: list[Popen[Any]] = []
        self.needs_main_thread = False
        self._spans: list[Span] = []
        self._limit: float = _MAX_BUFFERED
        self._has_room = threading.Condition()
        traces[attempt_id] = self

    def add(self, span: Span, *, wait: bool = True) -> None:
        """Blocks while the buffer is full."""
        if self.pid != os.getpid():
            return
        with self._has_room:
            if wait:
                self._has_room.wait_for(lambda: self.closed or len(self._spans) < self._limit)
            if not self.closed:
                self._spans.append(span)

    def take(self, *, close: bool = False) -> list[Span]:
        if close:
            self._limit = math.inf  # never block: only our caller empties the buffer
            for span in list(self.open.values()):
                # OpenInference marks the span of an agent that raises, and may never end it.
                error = span._status_error
                span.end(None if error else {"unfinished": True}, error)
        with self._has_room:
            spans, self._spans = self._spans, []
            self.closed |= close
            self._has_room.notify_all()
        return spans


class TracedSpan:
    """A span that has started. Its agent is its parent's, unless it names its own."""

    def __init__(
        self,
        trace: Trace,
        name: str,
        kind: str,
        agent: str | None,
        parent: "TracedSpan | None",
        adopted: "SDKSpan | None" = None,
    ) -> None:
        from agl._tracing import otel

        self._trace = trace
        self._name = name
        self._kind = kind
        self._attributes: Mapping[str, Any] = {}
        """Stored even if the span ends with an error."""
        self._agent = agent or (parent._agent if parent else None)
        self._is_claimed = bool(agent or (parent and parent._is_claimed))
        """Whether `agl.agent` or a framework's own adapter named it, and not a bare trace."""
        self._parent_id = parent._id if parent else None
        self._otel = adopted or otel.start(name, trace.attempt_id, parent and parent._otel)
        # An adopted span's own id comes from `random`, which the agent may have seeded.
        self._id = (
            os.urandom(8).hex() if adopted else f"{self._otel.get_span_context().span_id:016x}"
        )
        trace.open[self._id] = self

    @property
    def _status_error(self) -> str | None:
        return None if self._otel.status.is_ok else self._otel.status.description or "error"

    def end(
        self, attributes: Mapping[str, Any] | None = None, error: BaseException | str | None = None
    ) -> None:
        error = describe(error) if isinstance(error, BaseException) else error
        if not self._trace.open.pop(self._id, None):
            return
        values = {**(self._otel.attributes or {}), **self._attributes, **(attributes or {})}
        key = self._trace.llm.api_key
        span = Span(
            id=self._id,
            attempt_id=self._trace.attempt_id,
            name=redact(self._name, key),
            kind=self._kind,
            start=(self._otel.start_time or 0) / 1e9,
            end=(self._otel.end_time or time.time_ns()) / 1e9,
            parent_id=self._parent_id,
            agent=self._agent,
            attributes={k: storable(v, key) for k, v in values.items()},
            error=error and redact(error, key),
        )
        self._trace.add(span)


def redact(text: str, key: str) -> str:
    """Blank out the attempt's key, and any other secret."""
    return masked_text(text.replace(key, "[key]") if key else text, "[key]")


def storable(value: Any, key: str) -> Any:
    """The value as JSON without secrets, cut to a size and depth that every store takes."""
    try:
        text = redact(json.dumps(value, default=repr, allow_nan=False), key)
    except (TypeError, ValueError):  # a cycle, a NaN or a key that is not text
        text = redact(json.dumps(repr(value)), key)
    except RecursionError:
        return "[too deeply nested]"
    if len(text) > _MAX_VALUE and length_without_images(text) > _MAX_VALUE:
        return f"{text[:_MAX_VALUE]} [cut from {len(text)} characters]"
    return text if nests_deeper(text.encode(), MAX_DEPTH // 2) else json.loads(text)


def current_span() -> TracedSpan | None:
    """The innermost span around the calling code, whether ours, OpenTelemetry's or an adapter's."""
    own = _current.get()
    if own is None:
        return None
    found = (source.current_span() for source in (*watchers, *adapters))
    spans = [own, *(span for span in found if isinstance(span, TracedSpan))]
    return max(
        (span for span in spans if span._trace is own._trace),
        key=lambda span: span._otel.start_time or 0,
    )


def start_span(
    name: str, kind: str = "span", *, agent: str | None = None, parent: OpenSpan | None = None
) -> TracedSpan | None:
    """Start a span under `parent`, or else under the current one. None outside a rollout."""
    above = cast(TracedSpan | None, parent) or current_span()
    return above and TracedSpan(above._trace, name, kind, agent, above)


@contextlib.contextmanager
def inside(span: TracedSpan | None, *, ends: bool = True) -> Iterator[None]:
    """Make a span current. On the way out an error ends it, and so does `ends`."""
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
        if ends or failure:
            span.end(error=failure)
