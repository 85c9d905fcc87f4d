"""The tables, and their format version."""

from typing import LiteralString

from psycopg import AsyncConnection
from psycopg.rows import DictRow

from agl import UsageError

FORMAT = 3
_SETUP_LOCK = 0x41474C31  # "AGL1"

# A rollout's row holds its live attempt, so that one row lock fences every write.
# Bodies are text, since jsonb reorders keys and refuses NUL. So is each note, name and value.
_TABLES = """
CREATE TABLE agl_format (version integer NOT NULL);
CREATE TABLE agl_runs (run text PRIMARY KEY, position bigserial);
CREATE TABLE agl_rollouts (
    id text PRIMARY KEY, position bigserial, run text NOT NULL, mode text NOT NULL,
    step integer NOT NULL, "group" integer NOT NULL, max_attempts integer NOT NULL,
    task text NOT NULL, body text NOT NULL, notes jsonb NOT NULL DEFAULT '{}',
    status text NOT NULL DEFAULT 'queued', reward double precision, reason text, error text,
    trained boolean NOT NULL DEFAULT false, dropped text,
    tries integer NOT NULL DEFAULT 0, attempt_id text, runner text, lease_ends double precision,
    key_hash text
) WITH (autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 2000);
CREATE INDEX ON agl_rollouts (run, position);
CREATE INDEX ON agl_rollouts (run, step, position);
CREATE INDEX ON agl_rollouts (run, position) WHERE status = 'queued';
CREATE INDEX ON agl_rollouts (run, position) WHERE status = 'queued' AND tries > 0;
CREATE INDEX ON agl_rollouts (run, dropped, position) WHERE dropped IS NOT NULL;
CREATE INDEX ON agl_rollouts (run) WHERE status = 'running';
CREATE INDEX ON agl_rollouts (attempt_id) WHERE status = 'running';
CREATE INDEX ON agl_rollouts (key_hash) WHERE status = 'running';
CREATE TABLE agl_ended_attempts (
    id text PRIMARY KEY, rollout_id text NOT NULL, number integer NOT NULL, runner text NOT NULL,
    status text NOT NULL, lease_ends double precision NOT NULL, reason text, error text,
    reward double precision
);
CREATE INDEX ON agl_ended_attempts (rollout_id);
CREATE TABLE agl_spans (
    attempt_id text, id text, position bigserial, kind text NOT NULL, body text NOT NULL,
    PRIMARY KEY (attempt_id, id)
);
CREATE TABLE agl_resources (
    run text, name text, version integer, body text NOT NULL, PRIMARY KEY (run, name, version)
);
CREATE TABLE agl_metrics (
    run text, step integer, name text, value double precision NOT NULL,
    PRIMARY KEY (run, step, name)
)
"""
_MIGRATIONS: dict[int, LiteralString] = {  # by the format that each starts from
    1: "CREATE TABLE agl_images (digest text PRIMARY KEY, data bytea NOT NULL)",
    2: "ALTER TABLE agl_rollouts ADD COLUMN earnings text",
}


async def ensure_schema(db: AsyncConnection[DictRow], label: str) -> None:
    async with db.transaction():
        await db.execute("SELECT pg_advisory_xact_lock(%s)", (_SETUP_LOCK,))
        found = await (await db.execute("SELECT to_regclass('agl_format') AS name")).fetchone()
        if not (found and found["name"]):
            await db.execute(_TABLES)
            await db.execute("INSERT INTO agl_format VALUES (1)")
        row = await (await db.execute("SELECT version FROM agl_format")).fetchone()
        version = row["version"] if row else 0
        while version in _MIGRATIONS:
            await db.execute(_MIGRATIONS[version])
            version += 1
            await db.execute("UPDATE agl_format SET version = %s", (version,))
    if version != FORMAT:
        raise UsageError(
            f"{label}: store format {version}, but this AGL reads {FORMAT}; upgrade it"
        )
