"""The life of an attempt. Each function runs inside one transaction."""

import hashlib
import json
import secrets
import time
from collections.abc import Sequence
from sqlite3 import Connection, Row

from agl._contracts.earnings import Earnings
from agl._contracts.errors import StaleAttemptError
from agl._contracts.rollouts import Attempt, Claim, Outcome, Rollout, Sampling

_LIVE = "status = 'running' AND lease_ends > ?"


def to_rollout(row: Row) -> Rollout:
    fields = dict(row) | json.loads(row["body"])
    del fields["position"], fields["body"]
    fields.update(sampling=Sampling(**fields["sampling"]), trained=bool(row["trained"]))
    fields.update(task=json.loads(row["task"]), notes=json.loads(row["notes"]))
    earned = fields.pop("earnings", None)  # a read-only store of format 2 has no such column
    return Rollout(**fields, stored_earnings=earned and Earnings(**json.loads(earned)))


def to_attempt(row: Row) -> Attempt:
    return Attempt(**{name: row[name] for name in Attempt.__dataclass_fields__})


def read_rollout(db: Connection, rollout_id: str) -> Rollout:
    row = db.execute("SELECT * FROM rollouts WHERE id = ?", (rollout_id,)).fetchone()
    if row is None:
        raise KeyError(f"no rollout {rollout_id}")
    return to_rollout(row)


def claim(db: Connection, run: str, runner: str, limit: int, lease: float) -> list[Claim]:
    claims = []
    for (rollout_id,) in db.execute(
        "SELECT id FROM rollouts WHERE run = ? AND status = 'queued' ORDER BY position LIMIT ?",
        (run, limit),
    ).fetchall():
        count = "SELECT count(*) FROM attempts WHERE rollout_id = ?"
        number = db.execute(count, (rollout_id,)).fetchone()[0] + 1
        # 128 bits, so that the id serves as the attempt's OpenTelemetry trace id.
        attempt_id, key = secrets.token_hex(16), "agl-" + secrets.token_hex(24)
        attempt = Attempt(attempt_id, rollout_id, number, runner, "running", time.time() + lease)
        db.execute(
            "INSERT INTO attempts (id, rollout_id, number, runner, status, lease_ends, key_hash)"
            " VALUES (?, ?, ?, ?, 'running', ?, ?)",
            (attempt_id, rollout_id, number, runner, attempt.lease_ends, _hash(key)),
        )
        db.execute(
            "UPDATE rollouts SET status = 'running', attempt_id = ? WHERE id = ?",
            (attempt_id, rollout_id),
        )
        claims.append(Claim(read_rollout(db, rollout_id), attempt, key))
    return claims


def authorize(db: Connection, key: str) -> Claim | None:
    query = f"SELECT * FROM attempts WHERE key_hash = ? AND {_LIVE}"
    row = db.execute(query, (_hash(key), time.time())).fetchone()
    return row and Claim(read_rollout(db, row["rollout_id"]), to_attempt(row), key)


def renew(db: Connection, attempt_ids: Sequence[str], lease: float) -> list[str]:
    now = time.time()
    update = f"UPDATE attempts SET lease_ends = ? WHERE id = ? AND {_LIVE}"
    return [id for id in attempt_ids if db.execute(update, (now + lease, id, now)).rowcount]


def require_live(db: Connection, attempt_id: str) -> Row:
    query = f"SELECT * FROM attempts WHERE id = ? AND {_LIVE}"
    row = db.execute(query, (attempt_id, time.time())).fetchone()
    if row is None:
        raise StaleAttemptError(f"attempt {attempt_id} has ended, or its lease has expired")
    return row


def finish(db: Connection, attempt_id: str, outcome: Outcome) -> str | None:
    status = "failed" if outcome.reason else "succeeded"
    repeated = db.execute(
        "SELECT 1 FROM attempts WHERE id = ? AND status = ? AND reward IS ? AND reason IS ?",
        (attempt_id, status, outcome.reward, outcome.reason),
    ).fetchone()
    return None if repeated else _end(db, require_live(db, attempt_id), status, outcome)


def overdue(db: Connection, run: str) -> list[Row]:
    return db.execute(
        "SELECT a.* FROM rollouts r JOIN attempts a ON a.id = r.attempt_id"
        " WHERE r.run = ? AND r.status = 'running' AND a.lease_ends <= ?",
        (run, time.time()),
    ).fetchall()


def expire(db: Connection, run: str) -> list[str]:
    ended = []
    for attempt in overdue(db, run):
        error = f"runner {attempt['runner']} stopped renewing its lease"
        lost = Outcome(reason="runner_lost", error=error, retry=True)
        ended.append(_end(db, attempt, "expired", lost))
    return [id for id in ended if id is not None]


def cancel_unfinished(db: Connection, run: str) -> None:
    db.execute(
        "UPDATE attempts SET status = 'cancelled' WHERE id IN"
        " (SELECT attempt_id FROM rollouts WHERE run = ? AND status = 'running')",
        (run,),
    )
    db.execute(
        "UPDATE rollouts SET status = 'cancelled', dropped = 'interrupted'"
        " WHERE run = ? AND status IN ('queued', 'running')",
        (run,),
    )


def _end(db: Connection, attempt: Row, status: str, outcome: Outcome) -> str | None:
    error = outcome.error and outcome.error.encode(errors="backslashreplace").decode()
    result = (outcome.reward, outcome.reason, error)
    db.execute(
        "UPDATE attempts SET status = ?, reward = ?, reason = ?, error = ? WHERE id = ?",
        (status, *result, attempt["id"]),
    )
    rollout = read_rollout(db, attempt["rollout_id"])
    if outcome.retry and attempt["number"] < rollout.max_attempts:
        db.execute("UPDATE rollouts SET status = 'queued' WHERE id = ?", (rollout.id,))
        return None
    earned = outcome.earnings and json.dumps(vars(outcome.earnings))
    db.execute(
        "UPDATE rollouts SET status = ?, reward = ?, reason = ?, error = ?, dropped = ?,"
        " earnings = ? WHERE id = ?",
        ("failed" if outcome.reason else "succeeded", *result, outcome.reason, earned, rollout.id),
    )
    return rollout.id


def _hash(key: str) -> str:
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()
