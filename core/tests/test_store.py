"""What is SQLite's own. The conformance suite checks the rest."""

import asyncio
import sqlite3

import pytest

from agl import UsageError
from agl._storage.sqlite.store import SQLiteStore
from agl.plugin import Rollout, Span, StaleAttemptError


@pytest.fixture
async def store(tmp_path):
    store = SQLiteStore(f"sqlite:///{tmp_path}/store.db")
    await store.open()
    yield store
    await store.close()


def span(claim, id="s"):
    return Span(id, claim.attempt.id, "name", "span", 1.0, 2.0, attributes={"x": "'; --\ud800"})


async def claim_one(store, lease=30, **fields):
    await store.enqueue([Rollout("r", "run", {"q": 1}, **fields)])
    (claim,) = await store.claim("run", "runner", 5, lease)
    return claim


async def test_a_rollout_fails_once_its_attempts_are_used_up(store):
    await claim_one(store, lease=-1, max_attempts=1)
    await store.expire("run")
    assert await store.unfinished("run") == 0
    assert await store.count("run", "dropped") == {"runner_lost": 1}


async def test_a_refused_write_leaves_the_others_in_its_commit(store):
    claim = await claim_one(store)
    writes = [
        store.add_spans(claim.attempt.id if n % 2 else "gone", [span(claim, str(n))])
        for n in range(50)
    ]
    results = await asyncio.gather(*writes, return_exceptions=True)
    assert sum(isinstance(result, StaleAttemptError) for result in results) == 25
    assert len(await store.spans(claim.attempt.id)) == 25


async def test_a_key_opens_its_attempt_and_is_never_stored(store, tmp_path):
    claim = await claim_one(store)
    assert (await store.authorize(claim.key)).attempt.id == claim.attempt.id
    assert await store.authorize(claim.key + "x") is None
    assert not any(claim.key.encode() in path.read_bytes() for path in tmp_path.iterdir())


async def test_the_store_has_a_format_version_and_refuses_others(store, tmp_path):
    db = sqlite3.connect(tmp_path / "store.db")
    assert db.execute("PRAGMA journal_mode").fetchone() == ("wal",)
    assert db.execute("PRAGMA user_version").fetchone() == (3,)
    db.execute("PRAGMA user_version = 4")
    sqlite3.connect(tmp_path / "theirs.db").execute("CREATE TABLE customers (name)")
    (tmp_path / "text.db").write_text("not a database" * 20)
    for name, message in (
        ("store", "format 4"),
        ("theirs", "not an AGL store"),
        ("text", "not a data"),
    ):
        with pytest.raises(UsageError, match=message):
            await SQLiteStore(f"sqlite:///{tmp_path}/{name}.db").open()
