"""The embedded store: `sqlite:///relative.db` or `sqlite:////absolute.db`."""

import json
import math
import sqlite3
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import pydantic_core

from agl._contracts.earnings import Earnings
from agl._contracts.errors import AGLError, UsageError
from agl._contracts.rollouts import Attempt, Claim, Filter, Outcome, Resource, Rollout
from agl._contracts.trajectories import Span
from agl._storage.sqlite import leases
from agl._storage.sqlite.database import Database
from agl._storage.sqlite.schema import ensure_schema

_BODY = ("sampling", "resources", "timeout")
_POSITION = "SELECT position FROM rollouts WHERE id = ?"


def _dump(value: Any) -> str:
    return json.dumps(value, default=vars, separators=(",", ":"))


def _dump_span(span: Span) -> str:
    """Pydantic writes token ids four times as fast, but refuses text with a lone surrogate."""
    try:
        return pydantic_core.to_json(span).decode()
    except ValueError:
        return _dump(span)


class SQLiteStore:
    def __init__(self, url: str) -> None:
        path = url.removeprefix("sqlite:///")
        if path in (url, "", ":memory:"):
            raise UsageError(f"store {url}: name a file, as in sqlite:///runs/store.db")
        self._path = Path(path)

    async def open(self) -> None:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._db = Database(self._path)
        except (OSError, sqlite3.Error) as error:
            raise UsageError(f"{self._path}: cannot be opened as a store ({error})") from None
        try:
            prepare = self._db.read if self._db.read_only else self._db.write
            self._format = await prepare(
                lambda db: ensure_schema(db, str(self._path), read_only=self._db.read_only)
            )
            if not self._db.read_only:
                await self._db.rows("PRAGMA journal_mode = WAL")
        except AGLError as error:
            await self._db.close()
            raise UsageError(str(error)) from None

    async def close(self) -> None:
        await self._db.close()

    async def enqueue(self, rollouts: Sequence[Rollout]) -> None:
        bodies = [_dump({name: getattr(rollout, name) for name in _BODY}) for rollout in rollouts]
        rows = [
            (r.id, r.run, r.mode, r.step, r.group, r.max_attempts, _dump(r.task), body)
            for r, body in zip(rollouts, bodies, strict=True)
        ]

        def insert(db: sqlite3.Connection) -> None:
            runs = [(run,) for run in dict.fromkeys(rollout.run for rollout in rollouts)]
            db.executemany("INSERT OR REPLACE INTO runs (run) VALUES (?)", runs)
            db.executemany(
                "INSERT OR IGNORE INTO rollouts"
                ' (id, run, mode, step, "group", max_attempts, task, body)'
                " VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
                rows,
            )

        await self._db.write(insert)

    async def claim(self, run: str, runner: str, limit: int, lease: float) -> list[Claim]:
        # Idle runners poll, and a read takes no lock.
        waiting = "SELECT 1 FROM rollouts WHERE run = ? AND status = 'queued' LIMIT 1"
        if not await self._db.rows(waiting, run):
            return []
        return await self._db.write(lambda db: leases.claim(db, run, runner, limit, lease))

    async def renew(self, attempt_ids: Sequence[str], lease: float) -> list[str]:
        return await self._db.write(lambda db: leases.renew(db, attempt_ids, lease))

    async def expire(self, run: str) -> list[str]:
        if not await self._db.read(lambda db: leases.overdue(db, run)):
            return []
        return await self._db.write(lambda db: leases.expire(db, run))

    async def authorize(self, key: str) -> Claim | None:
        return self._db.peek(lambda db: leases.authorize(db, key))

    async def add_spans(self, attempt_id: str, spans: Sequence[Span]) -> None:
        rows = [(attempt_id, span.id, span.kind, _dump_span(span)) for span in spans]

        def insert(db: sqlite3.Connection) -> None:
            leases.require_live(db, attempt_id)
            db.executemany(
                "INSERT OR IGNORE INTO spans (attempt_id, id, kind, body) VALUES (?, ?, ?, ?)", rows
            )

        await self._db.write(insert)

    async def finish(self, attempt_id: str, outcome: Outcome) -> str | None:
        return await self._db.write(lambda db: leases.finish(db, attempt_id, outcome))

    async def account(self, verdicts: Mapping[str, str | None]) -> None:
        rows = [(reason is None, reason, id) for id, reason in verdicts.items()]
        await self._write_many("UPDATE rollouts SET trained = ?, dropped = ? WHERE id = ?", rows)

    async def annotate(self, notes: Mapping[str, Mapping[str, Any]]) -> None:
        def merge(db: sqlite3.Connection) -> None:
            for id, new in notes.items():
                for (old,) in db.execute(
                    "SELECT notes FROM rollouts WHERE id = ?", (id,)
                ).fetchall():
                    merged = _dump({**json.loads(old), **new})
                    db.execute("UPDATE rollouts SET notes = ? WHERE id = ?", (merged, id))

        await self._db.write(merge)

    async def put_earnings(self, earnings: Mapping[str, Earnings]) -> None:
        rows = [(_dump(earned), earned.reason, id) for id, earned in earnings.items()]
        await self._write_many("UPDATE rollouts SET earnings = ?, reason = ? WHERE id = ?", rows)

    async def rewind(self, run: str, step: int | None) -> None:
        def rewind(db: sqlite3.Connection) -> None:
            leases.cancel_unfinished(db, run)
            if step is not None:
                db.execute(
                    "UPDATE rollouts SET trained = 0, dropped = 'interrupted'"
                    " WHERE run = ? AND step > ? AND mode != 'eval'",
                    (run, step),
                )
                db.execute("DELETE FROM metrics WHERE run = ? AND step > ?", (run, step))

        await self._db.write(rewind)

    async def unfinished(self, run: str) -> int:
        query = "SELECT count(*) FROM rollouts WHERE run = ? AND status IN ('queued', 'running')"
        return (await self._db.rows(query, run))[0][0]

    async def rollouts(self, ids: Sequence[str]) -> list[Rollout]:
        return await self._db.read(lambda db: [leases.read_rollout(db, id) for id in ids])

    async def scan(
        self,
        run: str,
        where: Filter | None = None,
        *,
        after: str | None = None,
        limit: int = 500,
        backwards: bool = False,
    ) -> list[Rollout]:
        fields = {k: v for k, v in vars(where or Filter()).items() if v is not None}
        text = json.dumps(fields.pop("text", ""))[1:-1]
        # `+run` turns off that index. SQLite then scans the primary key, and needs no sort.
        indexed = fields.keys() & {"step", "status", "dropped"}
        tests = {"run = ?" if indexed else "+run = ?": run}
        tests |= {f'"{name}" = ?': value for name, value in fields.items()}
        if text:
            tests["instr(lower(task), ?)"] = text.lower()
        if after:
            tests[f"position {'<' if backwards else '>'} ({_POSITION})"] = after
        rows = await self._db.rows(
            f"SELECT * FROM rollouts WHERE {' AND '.join(tests)}"
            f" ORDER BY position {'DESC' if backwards else ''} LIMIT ?",
            *tests.values(),
            limit,
        )
        return [leases.to_rollout(row) for row in rows]

    async def attempts(self, rollout_id: str) -> list[Attempt]:
        query = "SELECT * FROM attempts WHERE rollout_id = ? ORDER BY number"
        return [leases.to_attempt(row) for row in await self._db.rows(query, rollout_id)]

    async def spans(self, attempt_id: str, kind: str | None = None) -> list[Span]:
        rows = await self._db.rows(
            "SELECT body FROM spans WHERE attempt_id = ? AND kind = coalesce(?, kind)"
            " ORDER BY position",
            attempt_id,
            kind,
        )
        return [Span(**json.loads(body)) for (body,) in rows]

    async def count(self, run: str, by: Literal["status", "reason", "dropped"]) -> dict[str, int]:
        column = {"status": "status", "reason": "reason", "dropped": "dropped"}[by]
        rows = await self._db.rows(
            f"SELECT {column}, count(*) FROM rollouts WHERE run = ? AND {column} IS NOT NULL"
            " GROUP BY 1 ORDER BY 2 DESC",
            run,
        )
        return {value: count for value, count in rows}

    async def runs(self, limit: int) -> list[str]:
        query = "SELECT run FROM runs ORDER BY position DESC LIMIT ?"
        return [run for (run,) in await self._db.rows(query, limit)]

    async def put_resource(self, run: str, resource: Resource) -> None:
        row = (run, resource.name, resource.version, _dump(resource))
        await self._write_many("INSERT OR REPLACE INTO resources VALUES (?, ?, ?, ?)", [row])

    async def resource(self, run: str, name: str, version: int) -> Resource:
        query = "SELECT body FROM resources WHERE run = ? AND name = ? AND version = ?"
        rows = await self._db.rows(query, run, name, version)
        if not rows:
            raise KeyError(f"no version {version} of resource {name!r}")
        return Resource(**json.loads(rows[0][0]))

    async def put_image(self, digest: str, data: bytes) -> None:
        await self._write_many("INSERT OR IGNORE INTO images VALUES (?, ?)", [(digest, data)])

    async def image(self, digest: str) -> bytes:
        query = "SELECT data FROM images WHERE digest = ?"
        for (data,) in await self._db.rows(query, digest) if self._format > 1 else ():
            return data
        raise KeyError(f"no image {digest}")

    async def put_metrics(self, run: str, step: int, values: Mapping[str, float]) -> None:
        rows = [(run, step, name, value) for name, value in values.items()]
        await self._write_many("INSERT OR REPLACE INTO metrics VALUES (?, ?, ?, ?)", rows)

    async def metrics(self, run: str) -> dict[int, dict[str, float]]:
        steps: dict[int, dict[str, float]] = {}
        query = "SELECT step, name, value FROM metrics WHERE run = ? ORDER BY step"
        for step, name, value in await self._db.rows(query, run):
            steps.setdefault(step, {})[name] = math.nan if value is None else value
        return steps

    async def _write_many(self, sql: str, rows: Sequence[Sequence[Any]]) -> None:
        await self._db.write(lambda db: db.executemany(sql, rows).close())
