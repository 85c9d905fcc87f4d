"""The tables of the SQLite store, and their format version."""

import sqlite3

from agl._contracts.errors import UsageError

FORMAT = 3
_APPLICATION_ID = 0x41474C31  # "AGL1"

_TABLES = """
CREATE TABLE runs (position INTEGER PRIMARY KEY AUTOINCREMENT, run TEXT NOT NULL UNIQUE);
CREATE TABLE rollouts (
    position INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, run TEXT NOT NULL,
    mode TEXT NOT NULL, step INTEGER NOT NULL, "group" INTEGER NOT NULL,
    max_attempts INTEGER NOT NULL,
    status TEXT NOT NULL DEFAULT 'queued', attempt_id TEXT, reward REAL, reason TEXT, error TEXT,
    trained INTEGER NOT NULL DEFAULT 0, dropped TEXT, body TEXT NOT NULL,
    task TEXT NOT NULL, notes TEXT NOT NULL DEFAULT '{}'
);
CREATE INDEX rollouts_by_status ON rollouts (run, status);
CREATE INDEX rollouts_by_step ON rollouts (run, step);
CREATE INDEX rollouts_dropped ON rollouts (run, dropped) WHERE dropped IS NOT NULL;
CREATE TABLE attempts (
    id TEXT PRIMARY KEY, rollout_id TEXT NOT NULL, number INTEGER NOT NULL, runner TEXT NOT NULL,
    status TEXT NOT NULL, lease_ends REAL NOT NULL, reason TEXT, error TEXT, reward REAL,
    key_hash TEXT NOT NULL UNIQUE, UNIQUE (rollout_id, number)
);
CREATE TABLE spans (
    position INTEGER PRIMARY KEY, attempt_id TEXT NOT NULL, id TEXT NOT NULL, kind TEXT NOT NULL,
    body TEXT NOT NULL, UNIQUE (attempt_id, id)
);
CREATE TABLE resources (
    run TEXT NOT NULL, name TEXT NOT NULL, version INTEGER NOT NULL, body TEXT NOT NULL,
    PRIMARY KEY (run, name, version)
);
CREATE TABLE metrics (
    run TEXT NOT NULL, step INTEGER NOT NULL, name TEXT NOT NULL, value REAL,
    PRIMARY KEY (run, step, name)
)
"""
_MIGRATIONS = {  # by the format that each starts from
    1: "CREATE TABLE images (digest TEXT PRIMARY KEY, data BLOB NOT NULL)",
    2: "ALTER TABLE rollouts ADD COLUMN earnings TEXT",
}


def ensure_schema(db: sqlite3.Connection, label: str, *, read_only: bool) -> int:
    """Create the tables, or bring them up to date. Returns their format."""
    if not db.execute("SELECT 1 FROM sqlite_master").fetchone():
        for statement in _TABLES.split(";"):
            db.execute(statement)
        db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
        db.execute("PRAGMA user_version = 1")
    if db.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
        raise UsageError(f"{label}: this database is not an AGL store; choose another file")
    version = db.execute("PRAGMA user_version").fetchone()[0]
    while version in _MIGRATIONS and not read_only:
        db.execute(_MIGRATIONS[version])
        version += 1
        db.execute(f"PRAGMA user_version = {version}")
    if version not in (*_MIGRATIONS, FORMAT):
        raise UsageError(
            f"{label}: store format {version}, but this AGL reads {FORMAT}; upgrade it"
        )
    return version
