import asyncio
import sqlite3
import subprocess
import sys

import pytest

from agl import UsageError
from agl._sqlite.store import SQLiteStore
from agl.plugin import Outcome, Resource, Rollout, Span, StaleAttemptError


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


async def test_repeated_writes_count_once(store):
    claim = await claim_one(store)
    await store.enqueue([claim.rollout])
    for _ in range(2):
        await store.add_spans(claim.attempt.id, [span(claim)])
    for _ in range(2):
        await store.finish(claim.attempt.id, Outcome(reward=1.0))
    assert await store.spans(claim.attempt.id) == [span(claim)]
    assert await store.count("run", "status") == {"succeeded": 1}
    with pytest.raises(StaleAttemptError):
        await store.finish(claim.attempt.id, Outcome(reward=0.0))


async def test_an_expired_attempt_that_reports_late_is_refused(store):
    late = await claim_one(store, lease=-1)
    for _ in ("before anyone has noticed", "after it was requeued"):
        assert await store.authorize(late.key) is None
        assert await store.renew([late.attempt.id], 30) == []
        with pytest.raises(StaleAttemptError):
            await store.add_spans(late.attempt.id, [span(late)])
        with pytest.raises(StaleAttemptError):
            await store.finish(late.attempt.id, Outcome(reward=9.0))
        await store.expire("run")
    (second,) = await store.claim("run", "other", 5, 30)
    await store.finish(second.attempt.id, Outcome(reward=1.0))
    (rollout,) = await store.rollouts(["r"])
    assert (rollout.reward, rollout.attempt_id) == (1.0, second.attempt.id)
    assert [attempt.status for attempt in await store.attempts("r")] == ["expired", "succeeded"]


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


async def test_processes_that_race_claim_each_rollout_once(store, tmp_path):
    await store.enqueue([Rollout(str(n), "run", {}) for n in range(300)])
    program = f"""
import asyncio
from agl._sqlite.store import SQLiteStore
async def main():
    store = SQLiteStore("sqlite:///{tmp_path}/store.db")
    await store.open()
    input("ready\\n")
    while claims := await store.claim("run", "racer", 2, 300):
        print(*(claim.rollout.id for claim in claims))
asyncio.run(main())
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    racers = [subprocess.Popen([sys.executable, "-c", program], **pipes) for _ in range(3)]
    assert [racer.stdout.readline() for racer in racers] == ["ready\n"] * 3
    for racer in racers:
        print(file=racer.stdin, flush=True)
    claimed = [int(id) for racer in racers for id in racer.communicate()[0].split()]
    assert sorted(claimed) == list(range(300))


async def test_rewinding_disowns_what_came_after_the_checkpoint(store):
    await store.enqueue([Rollout(str(step), "run", {}, step=step) for step in (1, 2, 3)])
    for claim in await store.claim("run", "runner", 2, 30):
        await store.finish(claim.attempt.id, Outcome(reward=1.0))
        await store.account({claim.rollout.id: None})
        await store.put_metrics("run", claim.rollout.step, {"reward": 1.0})
    await store.rewind("run", 1)
    assert [(r.status, r.trained, r.dropped) for r in await store.scan("run")] == [
        ("succeeded", True, None),
        ("succeeded", False, "interrupted"),
        ("cancelled", False, "interrupted"),
    ]
    assert await store.metrics("run") == {1: {"reward": 1.0}}


async def test_runs_that_share_a_store_do_not_see_each_other(store):
    await store.enqueue([Rollout(f"{run}{n}", run, {}) for n in range(3) for run in "ab"])
    await store.put_resource("a", Resource("prompt", "prompt", "text", 2))
    assert [r.id for r in await store.scan("a", after="a0", limit=1)] == ["a1"]
    assert [claim.rollout.id for claim in await store.claim("b", "runner", 9, 30)] == [
        "b0",
        "b1",
        "b2",
    ]
    assert (await store.resource("a", "prompt", 2)).value == "text"
    with pytest.raises(KeyError):
        await store.resource("b", "prompt", 2)


async def test_the_store_has_a_format_version_and_refuses_others(store, tmp_path):
    db = sqlite3.connect(tmp_path / "store.db")
    assert db.execute("PRAGMA journal_mode").fetchone() == ("wal",)
    assert db.execute("PRAGMA user_version").fetchone() == (1,)
    db.execute("PRAGMA user_version = 2")
    sqlite3.connect(tmp_path / "theirs.db").execute("CREATE TABLE customers (name)")
    (tmp_path / "text.db").write_text("not a database" * 20)
    for name, message in (
        ("store", "format 2"),
        ("theirs", "not an AGL store"),
        ("text", "not a data"),
    ):
        with pytest.raises(UsageError, match=message):
            await SQLiteStore(f"sqlite:///{tmp_path}/{name}.db").open()
