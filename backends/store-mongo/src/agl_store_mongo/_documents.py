"""Rollouts as documents. Each holds its attempts, so that one atomic update fences any write."""

import json
import zlib
from typing import Any

from agl.plugin import Attempt, Claim, Outcome, Rollout, Sampling
from agl_store_mongo._database import Document

_FIELDS = ("run", "mode", "step", "max_attempts")
_BODY = ("task", "group", "sampling", "resources", "timeout")
_STATE = ("status", "attempt_id", "reward", "reason", "error", "trained", "dropped")


def pack(value: Any) -> bytes:
    """BSON takes neither every key nor every number that JSON does, and no more than 16 MB."""
    return zlib.compress(json.dumps(value, default=vars, separators=(",", ":")).encode(), 1)


def unpack(body: bytes) -> Any:
    return json.loads(zlib.decompress(body))


def queued(rollout: Rollout, position: int) -> Document:
    fields = {name: getattr(rollout, name) for name in _FIELDS}
    body = pack({name: getattr(rollout, name) for name in _BODY})
    return fields | {"position": position, "body": body, "status": "queued", "attempts": []}


def to_rollout(document: Document) -> Rollout:
    body = unpack(document["body"])
    body["sampling"] = Sampling(**body["sampling"])
    fields = {name: document[name] for name in (*_FIELDS, *_STATE) if name in document}
    return Rollout(document["_id"], **body, **fields)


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
    return attempt | result | {"status": status, "dropped": outcome.reason}
