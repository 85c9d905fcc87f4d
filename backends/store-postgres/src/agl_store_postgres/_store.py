"""The store for `postgresql://` URLs."""

import hashlib
import json
import secrets
import time
from collections.abc import Mapping, Sequence
from typing import Any, Literal, LiteralString

from psycopg.rows import DictRow

from agl.plugin import (
    Attempt,
    Claim,
    Earnings,
    Filter,
    Outcome,
    Resource,
    Rollout,
    Sampling,
    Span,
    StaleAttemptError,
)
from agl_store_postgres import _statements as sql
from agl_store_postgres._database import Database

_COLUMNS = ("id", "run", "mode", "step", "group", "max_attempts")
_BODY = ("sampling", "resources", "timeout")
_STATE = ("status", "attempt_id", "reward", "reason", "error", "trained", "dropped")
_TESTS: dict[str, LiteralString] = {
    "mode": "mode = %(mode)s",
    "step": "step = %(step)s",
    "group": '"group" = %(group)s',
    "status": "status = %(status)s",
    "dropped": "dropped = %(dropped)s",
    "text": "strpos(lower(task), %(text)s) > 0",
}
_MOST_CLAIMS = 4096
_FLOOR_SECONDS = 3


def _dump(value: Any) -> str:
    return json.dumps(value, default=vars, separators=(",", ":"))


def _hash(key: str) -> str:
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()


def _rollout(row: DictRow) -> Rollout:
    body = json.loads(row["body"])
    body["sampling"] = Sampling(**body["sampling"])
    body["task"] = json.loads(row["task"])
    body["notes"] = {json.loads(name): json.loads(value) for name, value in row["notes"].items()}
    body["stored_earnings"] = row["earnings"] and Earnings(**json.loads(row["earnings"]))
    return Rollout(**body, **{name: row[name] for name in (*_COLUMNS, *_STATE)})


def _claim(row: DictRow, key: str) -> Claim:
    held = (row["attempt_id"], row["id"], row["tries"], row["runner"])
    return Claim(_rollout(row), Attempt(*held, "running", row["lease_ends"]), key)


def _stale(attempt_id: str) -> StaleAttemptError:
    return StaleAttemptError(f"attempt {attempt_id} has ended, or its lease has expired")


class PostgresStore:
    def __init__(self, url: str) -> None:
        self._db = Database(url)
        self._floors: dict[str, int] = {}
        self._floors_since = 0.0

    async def open(self) -> None:
        await self._db.open()

    async def close(self) -> None:
        await self._db.close()

    async def enqueue(self, rollouts: Sequence[Rollout]) -> None:
        columns = {name: [getattr(rollout, name) for rollout in rollouts] for name in _COLUMNS}
        bodies = [_dump({name: getattr(rollout, name) for name in _BODY}) for rollout in rollouts]
        if rollouts:
            tasks = [_dump(rollout.task) for rollout in rollouts]
            await self._db.run(sql.ENQUEUE, **columns, task=tasks, body=bodies)

    async def claim(self, run: str, runner: str, limit: int, lease: float) -> list[Claim]:
        limit = min(limit, _MOST_CLAIMS)
        keys = {secrets.token_hex(16): f"agl-{secrets.token_hex(24)}" for _ in range(limit)}
        attempts = {"ids": list(keys), "hashes": list(map(_hash, keys.values()))}
        # The queue's index keeps dead rows until a vacuum, so search from the last claim. Every
        # 3 s search from the start, for a rollout that was committed late or freed by a crash.
        if time.monotonic() - self._floors_since > _FLOOR_SECONDS:
            self._floors, self._floors_since = {}, time.monotonic()
        floor = self._floors.get(run, 0)
        rows = await self._db.run(
            sql.CLAIM, run=run, runner=runner, limit=limit, lease=lease, floor=floor, **attempts
        )
        rows.sort(key=lambda row: row["position"])
        self._floors[run] = max([floor, *(row["position"] for row in rows)])
        return [_claim(row, keys[row["attempt_id"]]) for row in rows]

    async def renew(self, attempt_ids: Sequence[str], lease: float) -> list[str]:
        rows = await self._db.run(sql.RENEW, ids=list(attempt_ids), lease=lease)
        live = {row["attempt_id"] for row in rows}
        return [id for id in attempt_ids if id in live]

    async def expire(self, run: str) -> list[str]:
        lost = vars(Outcome(reason="runner_lost", retry=True))
        rows = await self._db.run(
            sql.EXPIRE, run=run, status="failed", attempt_status="expired", **lost
        )
        return [row["id"] for row in rows if not row["again"]]

    async def authorize(self, key: str) -> Claim | None:
        query = f"SELECT * FROM agl_rollouts WHERE key_hash = %(hash)s AND {sql.LIVE}"
        return next((_claim(row, key) for row in await self._db.run(query, hash=_hash(key))), None)

    async def add_spans(self, attempt_id: str, spans: Sequence[Span]) -> None:
        columns = {"ids": [s.id for s in spans], "kinds": [s.kind for s in spans]}
        if not await self._db.run(
            sql.ADD_SPANS, id=attempt_id, bodies=list(map(_dump, spans)), **columns
        ):
            raise _stale(attempt_id)

    async def finish(self, attempt_id: str, outcome: Outcome) -> str | None:
        status = "failed" if outcome.reason else "succeeded"
        error = outcome.error and outcome.error.encode(errors="backslashreplace").decode()
        values = vars(outcome) | {"id": attempt_id, "status": status, "attempt_status": status}
        values["error"] = error and error.replace("\0", "\\x00")
        values["earnings"] = outcome.earnings and _dump(outcome.earnings)
        for row in await self._db.run(sql.FINISH, **values):
            return None if row["again"] else row["id"]
        if not await self._db.run(sql.FINISHED, **values):
            raise _stale(attempt_id)
        return None

    async def account(self, verdicts: Mapping[str, str | None]) -> None:
        await self._db.run(
            "UPDATE agl_rollouts r SET trained = v.why IS NULL, dropped = v.why"
            " FROM unnest(%(ids)s::text[], %(reasons)s::text[]) AS v (id, why) WHERE r.id = v.id",
            ids=list(verdicts),
            reasons=list(verdicts.values()),
        )

    async def annotate(self, notes: Mapping[str, Mapping[str, Any]]) -> None:
        await self._db.run(
            "UPDATE agl_rollouts r SET notes = r.notes || n.new::jsonb"
            " FROM unnest(%(ids)s::text[], %(new)s::text[]) AS n (id, new) WHERE r.id = n.id",
            ids=list(notes),
            new=[_dump({_dump(k): _dump(v) for k, v in new.items()}) for new in notes.values()],
        )

    async def put_earnings(self, earnings: Mapping[str, Earnings]) -> None:
        await self._db.run(
            "UPDATE agl_rollouts r SET earnings = e.body, reason = e.reason"
            " FROM unnest(%(ids)s::text[], %(bodies)s::text[], %(reasons)s::text[])"
            " AS e (id, body, reason) WHERE r.id = e.id",
            ids=list(earnings),
            reasons=[earned.reason for earned in earnings.values()],
            bodies=list(map(_dump, earnings.values())),
        )

    async def rewind(self, run: str, step: int | None) -> None:
        await self._db.run(sql.CANCEL, run=run)
        if step is not None:
            await self._db.run(sql.DISOWN, run=run, step=step)

    async def unfinished(self, run: str) -> int:
        query = "SELECT count(*) FROM agl_rollouts WHERE run = %(run)s"
        query += " AND (status = 'queued' OR status = 'running')"
        return (await self._db.run(query, run=run))[0]["count"]

    async def rollouts(self, ids: Sequence[str]) -> list[Rollout]:
        query = "SELECT * FROM agl_rollouts WHERE id = ANY(%(ids)s::text[])"
        found = {row["id"]: _rollout(row) for row in await self._db.run(query, ids=list(ids))}
        if missing := set(ids) - found.keys():
            raise KeyError(f"no rollout {min(missing)}")
        return [found[id] for id in ids]

    async def scan(
        self,
        run: str,
        where: Filter | None = None,
        *,
        after: str | None = None,
        limit: int = 500,
        backwards: bool = False,
    ) -> list[Rollout]:
        fields = vars(where or Filter()).copy()
        fields["text"] = json.dumps(fields["text"])[1:-1].lower() if fields["text"] else None
        query: LiteralString = "SELECT * FROM agl_rollouts WHERE run = %(run)s"
        for name, test in _TESTS.items():
            query += "" if fields[name] is None else f" AND {test}"
        if after:
            query += " AND position <" if backwards else " AND position >"
            query += " (SELECT position FROM agl_rollouts WHERE id = %(after)s)"
        query += " ORDER BY position DESC" if backwards else " ORDER BY position"
        rows = await self._db.run(
            f"{query} LIMIT %(limit)s", run=run, after=after, limit=limit, **fields
        )
        return list(map(_rollout, rows))

    async def attempts(self, rollout_id: str) -> list[Attempt]:
        return [Attempt(**row) for row in await self._db.run(sql.ATTEMPTS, id=rollout_id)]

    async def spans(self, attempt_id: str, kind: str | None = None) -> list[Span]:
        query = "SELECT body FROM agl_spans WHERE attempt_id = %(id)s"
        query += " AND kind = coalesce(%(kind)s, kind) ORDER BY position"
        rows = await self._db.run(query, id=attempt_id, kind=kind)
        return [Span(**json.loads(row["body"])) for row in rows]

    async def count(self, run: str, by: Literal["status", "reason", "dropped"]) -> dict[str, int]:
        rows = await self._db.run(
            "SELECT CASE %(by)s WHEN 'status' THEN status WHEN 'reason' THEN reason"
            " ELSE dropped END AS value, count(*)"
            " FROM agl_rollouts WHERE run = %(run)s GROUP BY 1 ORDER BY 2 DESC",
            run=run,
            by=by,
        )
        return {row["value"]: row["count"] for row in rows if row["value"] is not None}

    async def runs(self, limit: int) -> list[str]:
        query = "SELECT run FROM agl_runs ORDER BY position DESC LIMIT %(limit)s"
        return [row["run"] for row in await self._db.run(query, limit=limit)]

    async def put_resource(self, run: str, resource: Resource) -> None:
        await self._db.run(
            "INSERT INTO agl_resources VALUES (%(run)s, %(name)s, %(version)s, %(body)s)"
            " ON CONFLICT (run, name, version) DO UPDATE SET body = excluded.body",
            run=run,
            name=resource.name,
            version=resource.version,
            body=_dump(resource),
        )

    async def resource(self, run: str, name: str, version: int) -> Resource:
        query = "SELECT body FROM agl_resources"
        query += " WHERE run = %(run)s AND name = %(name)s AND version = %(version)s"
        for row in await self._db.run(query, run=run, name=name, version=version):
            return Resource(**json.loads(row["body"]))
        raise KeyError(f"no version {version} of resource {name!r}")

    async def put_image(self, digest: str, data: bytes) -> None:
        query = "INSERT INTO agl_images VALUES (%(digest)s, %(data)b) ON CONFLICT DO NOTHING"
        await self._db.run(query, digest=digest, data=data)

    async def image(self, digest: str) -> bytes:
        query = "SELECT data FROM agl_images WHERE digest = %(digest)s"
        for row in await self._db.run(query, digest=digest):
            return row["data"]
        raise KeyError(f"no image {digest}")

    async def put_metrics(self, run: str, step: int, values: Mapping[str, float]) -> None:
        await self._db.run(
            "INSERT INTO agl_metrics SELECT %(run)s, %(step)s, *"
            " FROM unnest(%(names)s::text[], %(values)s::float8[])"
            " ON CONFLICT (run, step, name) DO UPDATE SET value = excluded.value",
            run=run,
            step=step,
            names=list(values),
            values=list(map(float, values.values())),
        )

    async def metrics(self, run: str) -> dict[int, dict[str, float]]:
        steps: dict[int, dict[str, float]] = {}
        query = "SELECT * FROM agl_metrics WHERE run = %(run)s ORDER BY step"
        for row in await self._db.run(query, run=run):
            steps.setdefault(row["step"], {})[row["name"]] = row["value"]
        return steps
