"""Model-based testing: random operations on a real store, checked against an in-memory model."""

import random
from dataclasses import dataclass, field, replace
from typing import Any

from agl.plugin import Outcome, Rollout, Span, StaleAttemptError, Store
from agl_conformance._rules import expect_equal

_LIVE, _OVER = 3600.0, -3600.0  # leases, so that no step depends on the time
_OUTCOMES = (
    Outcome(0.0),
    Outcome(1.0),
    Outcome(None, "reward_missing", "none"),
    Outcome(None, "agent_error", "crashed", retry=True),
    Outcome(None, "timeout", "slow", retry=True),
)


@dataclass
class _Attempt:
    id: str
    key: str
    rollout_id: str
    leased: bool
    status: str = "running"
    outcome: Outcome | None = None
    spans: list[str] = field(default_factory=list)

    @property
    def live(self) -> bool:
        return self.leased and self.status == "running"


class RandomWalk:
    def __init__(self, store: Store, run: str, seed: int) -> None:
        self._store, self._run, self._seed = store, run, seed
        self._draw = random.Random(seed)
        self._rollouts: dict[str, Rollout] = {}
        self._tries: list[_Attempt] = []
        self._where = ""

    async def take(self, steps: int) -> None:
        weights = {self._enqueue: 3, self._claim: 4, self._expire: 2, self._rewind: 0.3}
        on_attempts = {self._renew: 2, self._add_spans: 4, self._finish: 5, self._authorize: 1}
        for step in range(steps):
            choices = weights | (on_attempts if self._tries else {})
            (action,) = self._draw.choices(list(choices), list(choices.values()))
            self._where = f"seed {self._seed}, step {step} ({action.__name__[1:]})"
            await action()
            self._same(await self._store.scan(self._run), [*self._rollouts.values()], "rollouts")
        for id in self._rollouts:
            seen = [(each.id, each.status) for each in await self._store.attempts(id)]
            self._same(
                seen, [(t.id, t.status) for t in self._tries if t.rollout_id == id], "attempts"
            )
        for each in self._tries:
            self._same([span.id for span in await self._store.spans(each.id)], each.spans, "spans")

    def _same(self, seen: Any, wanted: Any, what: str) -> None:
        if isinstance(seen, list) and len(seen) == len(wanted):
            for pair in zip(seen, wanted, strict=True):
                self._same(*pair, what)
        expect_equal(seen, wanted, f"{self._where}, {what}")

    def _change(self, id: str, **fields: Any) -> None:
        self._rollouts[id] = replace(self._rollouts[id], **fields)

    def _recent(self) -> _Attempt:
        return self._draw.choice(self._tries[-6:])

    def _end(self, ending: _Attempt, status: str, outcome: Outcome) -> str | None:
        ending.status, ending.outcome, id = status, outcome, ending.rollout_id
        tries = sum(each.rollout_id == id for each in self._tries)
        if outcome.retry and tries < self._rollouts[id].max_attempts:
            return self._change(id, status="queued")
        self._change(id, status="failed" if outcome.reason else "succeeded", dropped=outcome.reason)
        self._change(id, reward=outcome.reward, reason=outcome.reason, error=outcome.error)
        return id

    async def _enqueue(self) -> None:
        numbers = [self._draw.randrange(len(self._rollouts) + 4) for _ in range(2)]  # some repeat
        batch = [
            Rollout(f"{self._run}-{n}", self._run, {}, max_attempts=1 + n % 3) for n in numbers
        ]
        await self._store.enqueue(batch)
        for rollout in batch:
            self._rollouts.setdefault(rollout.id, rollout)

    async def _claim(self) -> None:
        limit, lease = self._draw.randint(1, 3), self._draw.choice((_LIVE, _LIVE, _OVER))
        claims = await self._store.claim(self._run, "walker", limit, lease)
        queued = [id for id, rollout in self._rollouts.items() if rollout.status == "queued"]
        self._same([claim.rollout.id for claim in claims], queued[:limit], "claims")
        for claim in claims:
            self._tries.append(_Attempt(claim.attempt.id, claim.key, claim.rollout.id, lease > 0))
            self._change(claim.rollout.id, status="running", attempt_id=claim.attempt.id)

    async def _renew(self) -> None:
        chosen, lease = self._recent(), self._draw.choice((_LIVE, _OVER))
        self._same(
            await self._store.renew([chosen.id], lease), [chosen.id] * chosen.live, "renewed"
        )
        chosen.leased = chosen.live and lease > 0

    async def _expire(self) -> None:
        ended = await self._store.expire(self._run)
        lost = Outcome(None, "runner_lost", "runner walker stopped renewing its lease", retry=True)
        overdue = [each for each in self._tries if each.status == "running" and not each.leased]
        wanted = [self._end(each, "expired", lost) for each in overdue]
        self._same(sorted(ended), sorted(filter(None, wanted)), "rollouts given up")

    async def _rewind(self) -> None:
        await self._store.rewind(self._run, None)
        for each in self._tries:
            each.status = "cancelled" if each.status == "running" else each.status
        for id, rollout in self._rollouts.items():
            if rollout.status in ("queued", "running"):
                self._change(id, status="cancelled", dropped="interrupted")

    async def _authorize(self) -> None:
        claim = await self._store.authorize((chosen := self._recent()).key)
        self._same(claim and claim.attempt.id, chosen.id if chosen.live else None, "opened")

    async def _add_spans(self) -> None:
        chosen, ids = self._recent(), [str(self._draw.randrange(6)) for _ in range(2)]
        spans = [Span(id, chosen.id, "name", "span", 0.0, 1.0) for id in ids]
        result = await _or_stale(self._store.add_spans(chosen.id, spans))
        self._same(result, None if chosen.live else "stale", "the write")
        if chosen.live:
            chosen.spans = list(dict.fromkeys(chosen.spans + ids))

    async def _finish(self) -> None:
        chosen, outcome = self._recent(), self._draw.choice(_OUTCOMES)
        result = await _or_stale(self._store.finish(chosen.id, outcome))
        wanted = None if chosen.outcome == outcome else "stale"
        if chosen.live:
            wanted = self._end(chosen, "failed" if outcome.reason else "succeeded", outcome)
        self._same(result, wanted, "the result")


async def _or_stale(write: Any) -> Any:
    try:
        return await write
    except StaleAttemptError:
        return "stale"
