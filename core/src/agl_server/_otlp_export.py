"""An ended rollout as an OTLP trace export, in JSON."""

import hashlib
import json
import os
import re
from typing import Any
from urllib.parse import unquote

from agl.plugin import Rollout, Span, Store, StoredRun

# Bulky, and of no use in a tracing tool.
_LEFT_OUT = ("prompt_ids", "token_ids", "logprobs")


def traces_url(collector: str) -> str:
    return collector.rstrip("/").removesuffix("/v1/traces") + "/v1/traces"


def collector_headers() -> dict[str, str]:
    pairs = (p.partition("=") for p in os.environ.get("OTEL_EXPORTER_OTLP_HEADERS", "").split(","))
    return {name.strip(): unquote(value).strip() for name, _, value in pairs if name.strip()}


async def export(store: Store, rollout: Rollout) -> dict[str, Any]:
    spans = (await StoredRun(store, rollout.run).trajectory(rollout)).spans
    about = {
        name: getattr(rollout, name) for name in ("run", "id", "mode", "step", "reward", "reason")
    }
    resource = {"service.name": "agl"} | {f"agl.rollout.{k}": v for k, v in about.items()}
    scope = {"scope": {"name": "agl"}, "spans": [_span(s) for s in spans if s.kind != "relay"]}
    return {
        "resourceSpans": [{"resource": {"attributes": _pairs(resource)}, "scopeSpans": [scope]}]
    }


def _span(span: Span) -> dict[str, Any]:
    attributes = _without_tokens(span.attributes) | {"agl.kind": span.kind, "agl.agent": span.agent}
    return {
        "traceId": _hex(span.attempt_id, 32),
        "spanId": _hex(span.id, 16),
        "parentSpanId": _hex(span.parent_id, 16) if span.parent_id else "",
        "name": span.name,
        "startTimeUnixNano": str(int(span.start * 1e9)),
        "endTimeUnixNano": str(int(span.end * 1e9)),
        "attributes": _pairs(attributes),
        "status": {"code": 2, "message": span.error} if span.error else {},
    }


def _hex(id: str, digits: int) -> str:
    fits = re.fullmatch(f"[0-9a-f]{{{digits}}}", id)
    return id if fits else hashlib.sha256(id.encode()).hexdigest()[:digits]


def _without_tokens(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_tokens(inner) for key, inner in value.items() if key not in _LEFT_OUT}
    return [_without_tokens(inner) for inner in value] if isinstance(value, list) else value


def _pairs(values: dict[str, Any]) -> list[dict[str, Any]]:
    return [
        {"key": key, "value": _typed(value)} for key, value in values.items() if value is not None
    ]


def _typed(value: Any) -> dict[str, Any]:
    if isinstance(value, bool | float):
        return {"boolValue" if isinstance(value, bool) else "doubleValue": value}
    if isinstance(value, int) and abs(value) < 2**63:
        return {"intValue": str(value)}
    return {"stringValue": value if isinstance(value, str) else json.dumps(value)}
