"""Rollouts as documents. Each holds its attempts, so that one atomic update fences any write."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

from agl.plugin import Attempt, Claim, Earnings, Outcome, RequestError, Rollout, Sampling, Span
from agl_store_mongo._database import Document

_FIELDS = ("run", "mode", "step", "group", "max_attempts")
_BODY = ("task", "sampling", "resources", "timeout")
_STATE = ("status", "attempt_id", "reward", "reason", "error", "trained", "dropped")
_MOST_BYTES = 15 * 2**20
_SEARCHED = 2**20  # characters of a task: its document must stay small


def pack(value: Any) -> bytes:
    """Compressed JSON: BSON refuses some keys and large integers, and documents over 16 MB."""
    return zlib.compress(json.dumps(value, default=vars, separators=(",", ":")).encode(), 1)


def unpack(body: bytes) -> Any:
    return json.loads(zlib.decompress(body))


def span_body(span: Span) -> bytes:
    if len(body := pack(span)) > _MOST_BYTES:
        size = f"{len(body) // 2**20} MB compressed, and MongoDB takes {_MOST_BYTES // 2**20}"
        raise RequestError(f"a span of kind {span.kind!r} has {size}", "span_too_large", 413)
    return body


def queued(rollout: Rollout, position: int) -> Document:
    fields = {name: getattr(rollout, name) for name in _FIELDS}
    body = pack({name: getattr(rollout, name) for name in _BODY})
    fields["text"] = json.dumps(rollout.task, separators=(",", ":"))[:_SEARCHED].lower()
    return fields | {"position": position, "body": body, "status": "queued", "attempts": []}


def to_rollout(document: Document) -> Rollout:
    body = unpack(document["body"])
    body["sampling"] = Sampling(**body["sampling"])
    body["notes"] = dict(map(unpack, document.get("notes", {}).values()))
    if earned := document.get("earnings"):
        body["stored_earnings"] = Earnings(**unpack(earned))
    fields = {name: document[name] for name in (*_FIELDS, *_STATE) if name in document}
    return Rollout(document["_id"], **body, **fields)


def note_fields(notes: Mapping[str, Any]) -> Document:
    """Names are in hex, since MongoDB reads a dot as a path and a dollar as an operator."""
    return {f"notes.{json.dumps(note[0]).encode().hex()}": pack(note) for note in notes.items()}


def to_attempts(document: Document) -> list[Attempt]:
    return [
        Attempt(
            each["id"],
            document["_id"],
            number,
            *(each.get(name) for name in ("runner", "status", "lease_ends", "reason", "error")),
        )
        for number, each in enumerate(document["attempts"], 1)
    ]


def to_claim(document: Document, key: str) -> Claim:
    return Claim(to_rollout(document), to_attempts(document)[-1], key)


def ending(document: Document, attempt_status: str, outcome: Outcome) -> Document:
    """The fields to set when the rollout's latest attempt ends."""
    error = outcome.error and outcome.error.encode(errors="backslashreplace").decode()
    result = {"reward": outcome.reward, "reason": outcome.reason, "error": error}
    tries = len(document["attempts"])
    attempt = {
        f"attempts.{tries - 1}.{k}": v for k, v in (result | {"status": attempt_status}).items()
    }
    if outcome.retry and tries < document["max_attempts"]:
        return attempt | {"status": "queued"}
    status = "failed" if outcome.reason else "succeeded"
    earned = outcome.earnings and pack(outcome.earnings)
    return attempt | result | {"status": status, "dropped": outcome.reason, "earnings": earned}
