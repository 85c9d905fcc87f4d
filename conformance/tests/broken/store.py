"""The SQLite store, with one rule broken in each subclass."""

import asyncio
import contextlib
import dataclasses
import secrets

from agl import AGLError
from agl._storage.sqlite.store import SQLiteStore
from agl.plugin import StaleAttemptError


class Fidelity(SQLiteStore):
    seen = "the rollout"

    async def enqueue(self, rollouts):
        ordered = [dataclasses.replace(r, task=dict(sorted(r.task.items()))) for r in rollouts]
        await super().enqueue(ordered)


class Durability(SQLiteStore):
    seen = "the spans"
    held = ()

    async def add_spans(self, attempt_id, spans):
        self.held = (*self.held, *spans)

    async def finish(self, attempt_id, outcome):
        await super().add_spans(attempt_id, self.held)
        await super().finish(attempt_id, outcome)


class Idempotence(SQLiteStore):
    seen = "the spans"

    async def add_spans(self, attempt_id, spans):
        fresh = [dataclasses.replace(span, id=secrets.token_hex(4)) for span in spans]
        await super().add_spans(attempt_id, fresh)


class Order(SQLiteStore):
    seen = "the claims"

    async def claim(self, *args):
        return (await super().claim(*args))[::-1]


class Exclusion(SQLiteStore):
    seen = "of 120 rollouts"

    async def claim(self, run, runner, limit, lease):
        queued = [rollout for rollout in await self.scan(run) if rollout.status == "queued"]
        await asyncio.sleep(0.01)
        claims = await super().claim(run, runner, limit, lease)
        return [dataclasses.replace(c, rollout=r) for c, r in zip(claims, queued, strict=False)]


class Processes(Exclusion):
    seen = "of 240 rollouts"
    lock = asyncio.Lock()

    async def claim(self, *args):
        async with self.lock:
            return await super().claim(*args)


class Model(SQLiteStore):
    """It forgets to say which rollouts it gave up."""

    seen = "(expire), rollouts given up"

    async def expire(self, run):
        await super().expire(run)
        return []


class Summaries(SQLiteStore):
    seen = "the runs"

    async def runs(self, limit):
        return (await super().runs(limit))[::-1]


class Leases(SQLiteStore):
    seen = "got ['queued', 'queued']"

    async def renew(self, attempt_ids, lease):
        return list(attempt_ids)


class Fencing(SQLiteStore):
    seen = "it accepted a reward"

    async def finish(self, attempt_id, outcome):
        with contextlib.suppress(StaleAttemptError):
            await super().finish(attempt_id, outcome)


class Retries(SQLiteStore):
    seen = "the rollouts"

    async def finish(self, attempt_id, outcome):
        await super().finish(attempt_id, dataclasses.replace(outcome, retry=True))


class Keys(SQLiteStore):
    seen = "what the keys open"

    async def claim(self, *args):
        claims = await super().claim(*args)
        vars(self).setdefault("known", {}).update({claim.key: claim for claim in claims})
        return claims

    async def authorize(self, key):
        return self.known.get(key)


class Accounting(SQLiteStore):
    seen = "trained"

    async def account(self, verdicts):
        await super().account(dict.fromkeys(verdicts))


class Paging(SQLiteStore):
    seen = "the page for {'after'"

    async def scan(self, run, after=None, **query):
        return await super().scan(run, **query)


class Filters(SQLiteStore):
    seen = "text='où est PARIS'"

    async def scan(self, run, where):
        return await super().scan(run, dataclasses.replace(where, text=None))


class Notes(SQLiteStore):
    seen = "the notes"

    async def annotate(self, notes):
        await super().annotate({id: {"z": new["z"]} for id, new in notes.items()})


class Earnings(SQLiteStore):
    seen = "the earnings"

    async def finish(self, attempt_id, outcome):
        return await super().finish(attempt_id, dataclasses.replace(outcome, earnings=None))


class Rewinding(SQLiteStore):
    seen = "the rollouts"

    async def rewind(self, run, step):
        await super().rewind(run, None)


class Separation(SQLiteStore):
    seen = "what an empty run sees"

    async def put_metrics(self, run, step, values):
        await super().put_metrics("all", step, values)

    async def metrics(self, run):
        return await super().metrics("all")


class Size(SQLiteStore):
    seen = "it raised AGLError"

    async def add_spans(self, attempt_id, spans):
        raise AGLError("the document is too large")


class Images(SQLiteStore):
    seen = "changed or cut"

    async def put_image(self, digest, data):
        await super().put_image(digest, data[: 2**16])
