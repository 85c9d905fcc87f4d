"""The rules for a store. Give it an address with `--set url=`. Each rule adds a run of its own."""

import asyncio
import base64
import contextlib
import dataclasses
import hashlib
import json
import secrets
import subprocess
import sys
from collections.abc import AsyncIterator, Awaitable
from dataclasses import dataclass
from subprocess import PIPE
from typing import Any

from agl import AGLError
from agl.plugin import (
    Claim,
    Earnings,
    Filter,
    Outcome,
    RequestError,
    Resource,
    Rollout,
    Sampling,
    Span,
    StaleAttemptError,
    Store,
)
from agl_conformance._rules import Broken, Subject, Suite, expect, expect_equal
from agl_conformance._suites import store_racer
from agl_conformance._suites.store_model import RandomWalk

suite = Suite()

_AWKWARD = {"$where": "'; --", "a.b": [2**70, 1e-300, None, True], "": "\0 \ud800 é 😀", "z": {}}


def url_of(subject: Subject) -> str:
    return subject.settings["url"].replace("{folder}", str(subject.folder))


@dataclass(frozen=True)
class _Run:
    store: Store
    id: str

    async def add(self, count: int = 1, **fields: Any) -> list[str]:
        rollouts = [
            Rollout(secrets.token_hex(8), self.id, {"n": n}, **fields) for n in range(count)
        ]
        await self.store.enqueue(rollouts)
        return [rollout.id for rollout in rollouts]

    async def claim(self, lease: float = 60) -> Claim:
        claims = await self.store.claim(self.id, "runner", 1, lease)
        expect_equal(len(claims), 1, "the number of claims")
        return claims[0]

    async def begin(self, lease: float = 60, **fields: Any) -> Claim:
        await self.add(**fields)
        return await self.claim(lease)

    async def read(self, claim: Claim) -> Rollout:
        return (await self.store.rollouts([claim.rollout.id]))[0]


@contextlib.asynccontextmanager
async def opened(subject: Subject, run: str | None = None) -> AsyncIterator[_Run]:
    store = subject.plugin(url_of(subject))
    await store.open()
    try:
        yield _Run(store, run or secrets.token_hex(8))
    finally:
        await store.close()


def _span(claim: Claim, id: str = "s", kind: str = "span") -> Span:
    return Span(id, claim.attempt.id, "name", kind, 1.5, 2.5, "parent", "agent", _AWKWARD, "error")


async def _expect_stale(write: Awaitable[object], what: str) -> None:
    with contextlib.suppress(StaleAttemptError):
        await write
        raise Broken(f"it accepted {what}")


@suite.rule(fix="Keep tasks, spans and resources as JSON text, which holds any key and any number.")
async def fidelity(subject: Subject) -> None:
    """What was written reads back the same, with its keys in order."""
    async with opened(subject) as run:
        store, prompt = run.store, Resource("$a.b", "prompt", _AWKWARD[""], 3)
        rollout = Rollout(
            secrets.token_hex(8),
            run.id,
            _AWKWARD,
            "val",
            2,
            5,
            Sampling(0.5, 2**47),
            {"$a.b": 3},
            9.5,
            4,
        )
        await store.enqueue([rollout])
        expect_equal(repr(await store.rollouts([rollout.id])), repr([rollout]), "the rollout")
        claim = await run.claim()
        spans = [_span(claim, "z"), _span(claim, "a", "model"), _span(claim, "m")]
        await store.add_spans(claim.attempt.id, spans)
        expect_equal(repr(await store.spans(claim.attempt.id)), repr(spans), "the spans")
        expect_equal(await store.spans(claim.attempt.id, "model"), spans[1:2], "those of one kind")
        await store.put_resource(run.id, prompt)
        await store.put_resource(run.id, dataclasses.replace(prompt, value="later", version=4))
        expect_equal(await store.resource(run.id, prompt.name, 3), prompt, "the resource")
        for step, values in ((10, {"a.b": 0.1}), (2, {"x": 1.0}), (10, {"c": -2.0})):
            await store.put_metrics(run.id, step, values)
        wanted = [(2, {"x": 1.0}), (10, {"a.b": 0.1, "c": -2.0})]
        expect_equal(list((await store.metrics(run.id)).items()), wanted, "the metrics")


@suite.rule(fix="Commit each write before it returns.")
async def durability(subject: Subject) -> None:
    """An acknowledged write is there for another connection, while the first is still open."""
    async with opened(subject) as run, opened(subject, run.id) as other:
        claim = await run.begin()
        await run.store.add_spans(claim.attempt.id, [_span(claim)])
        expect_equal(await other.store.spans(claim.attempt.id), [_span(claim)], "the spans")
        await run.store.finish(claim.attempt.id, Outcome(reward=0.5))
        expect_equal((await other.read(claim)).reward, 0.5, "the reward")


@suite.rule(fix="Key rollouts and spans by id, and let `finish` repeat with the same outcome.")
async def idempotence(subject: Subject) -> None:
    """A write that is repeated counts once."""
    async with opened(subject) as run:
        claim = await run.begin()
        await run.store.enqueue([Rollout(claim.rollout.id, run.id, claim.rollout.task)])
        for _ in range(2):
            await run.store.add_spans(claim.attempt.id, [_span(claim), _span(claim)])
        for _ in range(2):
            await run.store.finish(claim.attempt.id, Outcome(reward=1.0))
        expect_equal(await run.store.spans(claim.attempt.id), [_span(claim)], "the spans")
        expect_equal(await run.store.count(run.id, "status"), {"succeeded": 1}, "the rollouts")


@suite.rule(fix="Claim the oldest queued rollouts, and no more than `limit`.")
async def order(subject: Subject) -> None:
    """Rollouts are claimed in the order enqueued."""
    async with opened(subject) as run:
        ids = await run.add(4) + await run.add(3)
        for wanted in (ids[:5], ids[5:], []):
            claims = await run.store.claim(run.id, "runner", 5, 60)
            expect_equal([claim.rollout.id for claim in claims], wanted, "the claims")


@suite.rule(fix="Find and take a rollout in one atomic step.")
async def exclusion(subject: Subject) -> None:
    """Connections that race claim each rollout once."""

    async def race(run_id: str) -> list[str]:
        async with opened(subject, run_id) as racer:
            won: list[str] = []
            while len(won) < 200 and (claims := await racer.store.claim(run_id, "racer", 3, 60)):
                won += [claim.rollout.id for claim in claims]
            return won

    async with opened(subject) as run:
        ids = await run.add(120)
        won = [
            id for each in await asyncio.gather(*(race(run.id) for _ in range(4))) for id in each
        ]
        expect(sorted(won) == sorted(ids), f"{len(won)} claims on {len(set(won))} of 120 rollouts")


@suite.rule(fix="Take the lock in the database: one in the process holds back no other process.")
async def processes(subject: Subject) -> None:
    """Processes that race claim each rollout once."""
    async with opened(subject) as run:
        ids = await run.add(240)
        command = [sys.executable, "-u", "-m", store_racer.__name__]
        with contextlib.ExitStack() as stack:
            racers = [
                subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True) for _ in range(3)
            ]
            for racer in racers:
                stack.enter_context(racer)
                stack.callback(racer.kill)
                orders = json.dumps([subject.name, url_of(subject), run.id, sys.path])
                print(orders, file=racer.stdin, flush=True)
            ready = [racer.stdout and racer.stdout.readline() for racer in racers]
            expect(ready == ["ready\n"] * 3, "another process could not open the store")
            for racer in racers:
                print(file=racer.stdin, flush=True)
            won = [id for racer in racers for id in racer.communicate(timeout=120)[0].split()]
        expect(sorted(won) == sorted(ids), f"{len(won)} claims on {len(set(won))} of 240 rollouts")


@suite.rule(fix="Replay the seed, and compare with agl.plugin.Store what that step's method does.")
async def model(subject: Subject) -> None:
    """Over 600 random operations it agrees, after each, with a simple model."""
    first = int(subject.settings.get("seed", 0))
    for seed in range(first, first + 4):
        async with opened(subject) as run:
            await RandomWalk(run.store, run.id, seed).take(150)


@suite.rule(fix="Order runs by their latest enqueue.")
async def summaries(subject: Subject) -> None:
    """It lists the latest runs."""
    async with opened(subject) as ours, opened(subject) as other:
        for run in (ours, other, ours):
            await run.add()
        listed = [run for run in await ours.store.runs(1000) if run in (ours.id, other.id)]
        expect_equal(listed, [ours.id, other.id], "the runs")


@suite.rule(fix="Move the lease's end in `renew`, and requeue in `expire` what has passed it.")
async def leases(subject: Subject) -> None:
    """A lease lasts while it is renewed. When it runs out, the rollout runs again."""
    async with opened(subject) as run:
        kept, lost = await run.begin(lease=2), await run.begin(lease=0.1)
        expect_equal(await run.store.renew([kept.attempt.id], 60), [kept.attempt.id], "renewed")
        await asyncio.sleep(2.1)
        await run.store.expire(run.id)
        statuses = [(await run.read(claim)).status for claim in (kept, lost)]
        expect_equal(statuses, ["running", "queued"], "the renewed rollout and the other")
        again = await run.claim()
        expect_equal((again.rollout.id, again.attempt.number), (lost.rollout.id, 2), "the retry")


@suite.rule(fix="Check that the attempt is live in the same atomic step as its write.")
async def fencing(subject: Subject) -> None:
    """An attempt that has ended or lost its lease can write nothing more."""
    async with opened(subject) as run:
        store, late = run.store, await run.begin(lease=0.01)
        await asyncio.sleep(0.1)
        for when in ("before `expire`", "after `expire`"):
            expect_equal(await store.renew([late.attempt.id], 60), [], f"renewed {when}")
            await _expect_stale(store.add_spans(late.attempt.id, [_span(late)]), f"a span {when}")
            await _expect_stale(store.finish(late.attempt.id, Outcome(9.0)), f"a reward {when}")
            await store.expire(run.id)
        second = await run.claim()
        await store.finish(second.attempt.id, Outcome(1.0))
        await _expect_stale(store.finish(second.attempt.id, Outcome(0.0)), "a second outcome")
        await _expect_stale(store.add_spans(second.attempt.id, [_span(second)]), "a late span")
        rollout = await run.read(late)
        expect_equal((rollout.reward, rollout.attempt_id), (1.0, second.attempt.id), "what counts")
        expect_equal(await store.spans(late.attempt.id), [], "the expired attempt's spans")


@suite.rule(fix="Requeue only if `outcome.retry` is set and attempts are left.")
async def retries(subject: Subject) -> None:
    """A rollout is tried a set number of times, and then fails with its reason."""
    async with opened(subject) as run:
        first = await run.begin(max_attempts=2)
        await run.store.finish(first.attempt.id, Outcome(None, "timeout", "one", retry=True))
        last = await run.claim()
        await run.store.finish(last.attempt.id, Outcome(None, "agent_error", "two", retry=True))
        final = await run.begin()
        await run.store.finish(final.attempt.id, Outcome(None, "reward_missing", "none"))
        seen = [(r.status, r.reward, r.reason, r.dropped) for r in await run.store.scan(run.id)]
        wanted = [("failed", None, reason, reason) for reason in ("agent_error", "reward_missing")]
        expect_equal(seen, wanted, "the rollouts")
        tries = [(a.number, a.status, a.error) for a in await run.store.attempts(first.rollout.id)]
        expect_equal(tries, [(1, "failed", "one"), (2, "failed", "two")], "the attempts")
        expect_equal(await run.store.unfinished(run.id), 0, "unfinished")


@suite.rule(fix="Give each attempt a random key, store its hash, and check the lease with it.")
async def keys(subject: Subject) -> None:
    """A key opens its own attempt, and only while that lasts."""
    async with opened(subject) as run:
        claims = [await run.begin(), await run.begin(), await run.begin(lease=0.01)]
        await run.store.finish(claims[1].attempt.id, Outcome(1.0))
        await asyncio.sleep(0.1)
        tried = [*(claim.key for claim in claims), claims[0].key[:-1], ""]
        found = [await run.store.authorize(key) for key in tried]
        wanted = [claims[0].attempt.id, None, None, None, None]
        expect_equal([claim and claim.attempt.id for claim in found], wanted, "what the keys open")


@suite.rule(fix="Set `trained` and `dropped` from each verdict, and count over the whole run.")
async def accounting(subject: Subject) -> None:
    """It keeps and counts why each rollout was left out."""
    async with opened(subject) as run:
        ids = await run.add(4)
        for claim in await run.store.claim(run.id, "runner", 3, 60):
            await run.store.finish(claim.attempt.id, Outcome(0.0))
        await run.store.account({ids[0]: None, ids[1]: "equal_rewards", ids[2]: "equal_rewards"})
        trained = [rollout.trained for rollout in await run.store.rollouts(ids[::-1])]
        expect_equal(trained, [False, False, False, True], "trained, in the order asked for")
        counts = [await run.store.count(run.id, by) for by in ("status", "dropped", "reason")]
        expect_equal(counts, [{"succeeded": 3, "queued": 1}, {"equal_rewards": 2}, {}], "counts")


@suite.rule(fix="Page by the order enqueued, and filter before the limit.")
async def paging(subject: Subject) -> None:
    """A scan returns each rollout once, page by page."""
    async with opened(subject) as run:
        ids = await run.add(3, step=1) + await run.add(3, step=1, mode="val") + await run.add(2)
        cases: list[tuple[dict[str, Any], list[str]]] = [
            ({"limit": 4}, ids[:4]),
            ({"after": ids[3], "limit": 3}, ids[4:7]),
            ({"after": ids[-1]}, []),
            ({"backwards": True, "after": ids[3], "limit": 2}, [ids[2], ids[1]]),
            ({"where": Filter(mode="val"), "limit": 2}, ids[3:5]),
            ({"where": Filter(mode="train", step=0)}, ids[6:]),
        ]
        for query, wanted in cases:
            page = await run.store.scan(run.id, **query)
            expect_equal([rollout.id for rollout in page], wanted, f"the page for {query}")


@suite.rule(fix="Apply every field of the filter, and take its text as plain text.")
async def filters(subject: Subject) -> None:
    """A scan finds rollouts by group, status, reason and the words of their task."""
    async with opened(subject) as run:
        questions = ["Où est Paris?", '100% "a.c"', "1000 abc"]
        ids = [secrets.token_hex(8) for _ in questions]
        await run.store.enqueue(
            [Rollout(ids[n], run.id, {"q": q}, group=n) for n, q in enumerate(questions)]
        )
        await run.claim()
        await run.store.account({ids[2]: "equal_rewards"})
        for where, wanted in {
            Filter(group=1): [1],
            Filter(status="queued"): [1, 2],
            Filter(dropped="equal_rewards"): [2],
            Filter(text="où est PARIS"): [0],
            Filter(text="100%"): [1],
            Filter(text="a.c"): [1],
            Filter(text='"a'): [1],
            Filter(text="timeout"): [],
        }.items():
            seen = [rollout.group for rollout in await run.store.scan(run.id, where)]
            expect_equal(seen, wanted, f"the groups for {where}")


@suite.rule(fix="Keep each note whole under its name, and leave the rollout's other notes alone.")
async def notes(subject: Subject) -> None:
    """Notes add up, and come back as they were written."""
    async with opened(subject) as run:
        (id,) = await run.add()
        await run.store.annotate({id: {**_AWKWARD, "z": {"old": 1}}})
        await run.store.annotate({id: {"z": {"new": None}}})
        (rollout,) = await run.store.rollouts([id])
        expect_equal(rollout.notes, {**_AWKWARD, "z": {"new": None}}, "the notes")


@suite.rule(fix="Keep an outcome's `earnings` as JSON text, in the write that ends the rollout.")
async def earnings(subject: Subject) -> None:
    """A rollout keeps what its last attempt earned, until `put_earnings` replaces it."""
    async with opened(subject) as run:
        first = await run.begin()
        lost = Earnings(step_rewards=[9.0], fault="world", reason="agent_error")
        await run.store.finish(first.attempt.id, Outcome(None, "agent_error", "", True, lost))
        expect_equal((await run.read(first)).stored_earnings, None, "a retried rollout's earnings")
        earned = Earnings(0.5, [1e-300, -2.0], {"$a.b é": 3.0})
        await run.store.finish((await run.claim()).attempt.id, Outcome(0.5, earnings=earned))
        expect_equal((await run.read(first)).earnings, earned, "the earnings")
        scored = dataclasses.replace(earned, parts={"$a.b": 1.0}, human_scores=[0.25])
        scored = dataclasses.replace(scored, fault="reward", reason="reward_failed")
        await run.store.put_earnings({first.rollout.id: scored})
        expect_equal((await run.read(first)).earnings, scored, "the earnings that were put")
        expect_equal(await run.store.count(run.id, "reason"), {"reward_failed": 1}, "the reasons")


@suite.rule(fix="Cancel what is unfinished, and disown the rollouts and metrics after the step.")
async def rewinding(subject: Subject) -> None:
    """Resuming forgets the training that came after the checkpoint."""
    async with opened(subject) as run:
        for step in (1, 2):
            claim = await run.begin(step=step)
            await run.store.finish(claim.attempt.id, Outcome(1.0))
            await run.store.account({claim.rollout.id: None})
            await run.store.put_metrics(run.id, step, {"reward": 1.0})
        running = await run.begin(step=3)
        await run.add(step=3)
        await run.store.rewind(run.id, 1)
        seen = [(r.status, r.trained, r.dropped) for r in await run.store.scan(run.id)]
        later = [(status, False, "interrupted") for status in ("succeeded", *["cancelled"] * 2)]
        expect_equal(seen, [("succeeded", True, None), *later], "the rollouts")
        expect_equal(await run.store.metrics(run.id), {1: {"reward": 1.0}}, "the metrics")
        await _expect_stale(run.store.finish(running.attempt.id, Outcome(1.0)), "a cancelled one")


@suite.rule(fix="Filter every query by its run.")
async def separation(subject: Subject) -> None:
    """Runs that share a store do not see each other."""
    async with opened(subject) as ours, opened(subject) as theirs:
        await theirs.add()
        await theirs.store.put_resource(theirs.id, Resource("llm", "model", "theirs"))
        await theirs.store.put_metrics(theirs.id, 1, {"reward": 1.0})
        store, run = ours.store, ours.id
        await store.rewind(run, 0)
        seen = [await store.claim(run, "runner", 9, 60), await store.scan(run)]
        seen += [await store.metrics(run), await store.unfinished(run)]
        expect_equal(seen, [[], [], {}, 0], "what an empty run sees")
        expect_equal(await store.count(theirs.id, "status"), {"queued": 1}, "the other run")
        with contextlib.suppress(KeyError):
            raise Broken(f"it returned {await store.resource(run, 'llm', 0)}")


@suite.rule(fix="Store it, or raise RequestError: any other error stops the whole run.")
async def size(subject: Subject) -> None:
    """A span of 24 MB is kept, or fails its own attempt alone."""
    async with opened(subject) as run:
        claim, noise = await run.begin(), base64.b64encode(secrets.token_bytes(18 * 10**6)).decode()
        huge = dataclasses.replace(_span(claim), attributes={"noise": noise})
        try:
            await run.store.add_spans(claim.attempt.id, [huge])
            expect(await run.store.spans(claim.attempt.id) == [huge], "the span was lost or cut")
        except RequestError:
            pass
        except AGLError as error:
            raise Broken(f"it raised {type(error).__name__}: {error}") from None
        await run.store.finish(claim.attempt.id, Outcome(reason="span_too_large"))


@suite.rule(fix="Keep the bytes by their digest; a second write does nothing.")
async def images(subject: Subject) -> None:
    """An image of 15 MB comes back whole, to any client, however many write it at once."""
    data = secrets.token_bytes(15 * 2**20)
    digest = hashlib.sha256(data).hexdigest()
    async with opened(subject) as writer, opened(subject) as reader:
        with contextlib.suppress(KeyError):
            await reader.store.image(digest)
            raise Broken("it returned an image that nobody wrote")
        await asyncio.gather(*(run.store.put_image(digest, data) for run in (writer, reader)))
        expect(await reader.store.image(digest) == data, "the image was changed or cut")
