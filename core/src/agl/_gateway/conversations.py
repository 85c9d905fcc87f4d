"""Sorts a hosted model's calls into conversations. Each is a rollout that waits for its reward."""

import asyncio
import hashlib
import json
import secrets
from collections import OrderedDict
from collections.abc import Callable, Sequence

from agl._contracts.chat import Message
from agl._contracts.errors import RequestError, StaleAttemptError
from agl._contracts.rollouts import RECORDED, Attempt, Claim, Outcome, Rollout
from agl._contracts.store import Store

_MOST_OPEN = 2000
_LEASE = 100 * 365 * 86400.0  # a reward may come at any time
ID_LENGTH = 24


class Conversations:
    """With no store they are only told apart, so that each continues its own tokens."""

    def __init__(self, store: Store | None, run: str, forget: Callable[[list[str]], None]) -> None:
        self._store = store
        self._run = run
        self._forget = forget
        self._open: OrderedDict[str, Claim] = OrderedDict()
        """By the digest of its name, or else of all that has been said in it."""
        self._starting = asyncio.Lock()

    async def find(self, name: str | None, messages: Sequence[Message]) -> Claim:
        """The one with this name, or the one that these messages continue, or a new one."""
        async with self._starting:
            if name:
                key = _digest(name)
                return self._keep(key, self._open.get(key) or await self._begin(key, name))
            replies = [n for n, each in enumerate(messages, 1) if each["role"] == "assistant"]
            found = self._open.pop(_digest_of(messages[: replies[-1]]), None) if replies else None
            return found or await self._begin(secrets.token_hex(ID_LENGTH // 2), None)

    def went_on(self, claim: Claim, messages: Sequence[Message]) -> None:
        self._keep(_digest_of(messages), claim)

    async def reward(self, name: str | None, call_id: str, value: float) -> None:
        if not self._store:
            raise RequestError(
                "nothing is recorded: start agl host with --record DIR", "not_recording", 409
            )
        id = _digest(name) if name else call_id[:ID_LENGTH]
        try:
            (rollout,) = await self._store.rollouts([id])
            await self._store.finish(rollout.attempt_id or "", Outcome(value))
        except KeyError:
            raise RequestError("no such conversation was recorded", "not_found", 404) from None
        except StaleAttemptError:
            raise RequestError(
                "this conversation has another reward already", "already_rewarded", 409
            ) from None
        for key in [key for key, claim in self._open.items() if claim.rollout.id == id]:
            del self._open[key]
        self._forget([id])

    async def _begin(self, id: str, name: str | None) -> Claim:
        rollout = Rollout(id, self._run, {RECORDED: name or id}, "eval", resources={"llm": 0})
        if not (store := self._store):
            return Claim(rollout, Attempt(id, id, 1, "host", "running", 0.0), "")
        await store.enqueue([rollout])  # which changes nothing if it began before a restart
        await store.claim(self._run, "host", _MOST_OPEN, _LEASE)
        (rollout,), (attempt, *_) = await store.rollouts([id]), await store.attempts(id)
        if rollout.status != "running":
            raise RequestError(
                f"the conversation {name!r} has its reward, and so has ended: use a new name",
                "already_rewarded",
                409,
            )
        return Claim(rollout, attempt, "")

    def _keep(self, key: str, claim: Claim) -> Claim:
        # Of two conversations that are the same so far, the later is the likelier to go on.
        if (twin := self._open.pop(key, claim)) is not claim:
            self._forget([twin.rollout.id])
        self._open[key] = claim
        if len(self._open) > _MOST_OPEN:
            self._forget([self._open.popitem(last=False)[1].rollout.id])
        return claim


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:ID_LENGTH]


def _digest_of(messages: Sequence[Message]) -> str:
    calls = ([call.get("id") for call in each.get("tool_calls") or ()] for each in messages)
    return _digest(
        [(m["role"], m.get("content") or "", ids) for m, ids in zip(messages, calls, strict=True)]
    )
