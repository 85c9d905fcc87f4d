"""The OpenTelemetry SDK behind our spans. Only runners import it."""

import os
from typing import cast

from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Span, TracerProvider
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.sdk.trace.sampling import ALWAYS_ON


class _SystemIds(RandomIdGenerator):
    # The default draws from `random`, so an agent that seeds it would repeat span ids.
    def generate_span_id(self) -> int:
        return int.from_bytes(os.urandom(8)) or 1


def new_provider() -> TracerProvider:
    # People set OTEL_SDK_DISABLED to silence a framework. Rewards are spans, and must still flow.
    disabled = os.environ.pop("OTEL_SDK_DISABLED", None)
    provider = TracerProvider(ALWAYS_ON, Resource({}), False, id_generator=_SystemIds())
    if disabled is not None:
        os.environ["OTEL_SDK_DISABLED"] = disabled
    return provider


_tracer = new_provider().get_tracer("agl")


def start(name: str, attempt_id: str, parent: Span | None) -> Span:
    root = trace.NonRecordingSpan(trace.SpanContext(int(attempt_id, 16), 1, is_remote=True))
    return cast(Span, _tracer.start_span(name, trace.set_span_in_context(parent or root)))
