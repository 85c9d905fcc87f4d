"""Sorts a hosted model's calls into conversations. Each is a rollout that waits for its reward.

A call joins a conversation only if it matches exactly one. Otherwise it begins a new one.
"""

import asyncio
import contextlib
import dataclasses
import hashlib
import json
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass

from agl._contracts.chat import Message
from agl._contracts.deltas import expanded
from agl._contracts.errors import RequestError, StaleAttemptError
from agl._contracts.images import load_span_images
from agl._contracts.rollouts import RECORDED, Attempt, Claim, Outcome, Resource, Rollout
from agl._contracts.store import Store
from agl._contracts.trajectories import Span
from agl._gateway.sized_cache import SizedCache

_LEASE = 100 * 365 * 86400.0  # a reward may come at any time
_ID_LENGTH = 24
_INDEX_FORMAT, _INDEX_BYTES = 1, 32 * 2**20


@dataclass(frozen=True)
class ConversationHints:
    """What a call says of the conversation that it belongs to."""

    messages: Sequence[Message]
    body: object
    name: str | None
    user: object
    previous: Span | None
    """The call that its `previous_response_id` names."""
    idempotency_key: str | None
    is_retry: bool | None
    """None if the client does not say."""


@dataclass(frozen=True)
class Turn:
    """A call's position in a conversation. Stored in the index, and in its span as `turn`."""

    id: str
    """Begins with the conversation's id, so a reward can name either."""
    request: str
    """A digest that its retries share."""
    follows: str | None = None
    """The id of the call whose reply it answers."""
    is_sure: bool = True
    """False for the retry of a first call, which may be another user sending the same text."""

    @property
    def conversation(self) -> str:
        return _conversation_of(self.id)


_AMBIGUOUS = Turn("", "")
"""Stands for a history or a request that several conversations have."""


class _Index:
    """Turns by key. It is kept in the store if there is one, and then survives a restart."""

    def __init__(self, store: Store | None, run: str) -> None:
        self._store = store
        self._run = run
        self._unrecorded = SizedCache[Turn](_INDEX_BYTES)

    async def get(self, key: str) -> Turn | None:
        if not self._store:
            return self._unrecorded.get(key)
        with contextlib.suppress(KeyError):
            found = await self._store.resource(self._run, f"agl.turn.{key}", _INDEX_FORMAT)
            return Turn(**json.loads(found.value))

    async def put(self, key: str, turn: Turn) -> None:
        if not self._store:
            self._unrecorded.put(key, turn)
            return
        entry = Resource(f"agl.turn.{key}", "setting", json.dumps(vars(turn)), _INDEX_FORMAT)
        await self._store.put_resource(self._run, entry)


class Conversations:
    """With no store nothing is recorded. Calls are still grouped, to reuse sampled tokens."""

    def __init__(self, store: Store | None, run: str) -> None:
        self.is_recording = store is not None
        self._store = store
        self._run = run
        self._index = _Index(store, run)
        """A turn for each request and each history, and the latest of each conversation."""
        self._in_flight: dict[str, list[Turn]] = {}
        self._changes = asyncio.Condition()

    @contextlib.asynccontextmanager
    async def placing(self, hints: ConversationHints) -> AsyncIterator[tuple[Claim, Turn]]:
        async with self._changes:
            claim, turn = await self._find(hints)
            if not hints.name:
                await self._register(turn.request, turn, self._open_at)
            turns = self._in_flight.setdefault(turn.conversation, [])
            turns.append(turn)
        try:
            yield claim, turn
        finally:
            turns.remove(turn)
            if not turns:
                del self._in_flight[turn.conversation]
                async with self._changes:
                    self._changes.notify_all()

    async def answered(self, turn: Turn, hints: ConversationHints, reply: Message) -> None:
        async with self._changes:
            await self._index.put(turn.conversation, turn)
            if not hints.name:  # an ended conversation counts too: its user may write on
                history = _history(hints.user, [*hints.messages, reply])
                await self._register(history, turn, self._is_latest)

    async def recorded(self, call_id: str) -> Span | None:
        store = self._store
        assert store
        for attempt in await store.attempts(_conversation_of(call_id)):
            calls = expanded(await store.spans(attempt.id, "model"))
            for call in await load_span_images(store, [c for c in calls if c.id == call_id]):
                return call

    async def reward(self, name: str | None, call_id: str, value: float) -> str:
        """Ends a conversation, and returns its id."""
        if not (store := self._store):
            raise RequestError(
                "nothing is recorded: start agl host with --record DIR", "not_recording", 409
            )
        id = _digest(name) if name else _conversation_of(call_id)
        async with self._changes:
            await self._changes.wait_for(lambda: id not in self._in_flight)
            try:
                (rollout,) = await store.rollouts([id])
                attempt = rollout.attempt_id or ""
                if rollout.status == "running" and rollout.task[RECORDED] == id:  # it has no name
                    lost = _abandoned(await store.spans(attempt, "model"), call_id)
                    await store.add_spans(attempt, list(map(_undelivered, lost)))
                await store.finish(attempt, Outcome(value))
            except KeyError:
                raise RequestError("no such conversation was recorded", "not_found", 404) from None
            except StaleAttemptError:
                raise RequestError(
                    "this conversation has another reward already", "already_rewarded", 409
                ) from None
        return id

    async def _find(self, hints: ConversationHints) -> tuple[Claim, Turn]:
        request = _digest([hints.body, hints.idempotency_key])

        def placed(claim: Claim, follows: str | None, is_sure: bool = True) -> tuple[Claim, Turn]:
            return claim, Turn(claim.rollout.id + secrets.token_hex(4), request, follows, is_sure)

        if hints.name:
            if claim := await self._begin(_digest(hints.name), hints.name):
                return placed(claim, None)
            problem = f"the conversation {hints.name!r} has its reward, and so has ended"
            raise RequestError(f"{problem}: use a new name", "already_rewarded", 409)
        last, same = await self._last_reply(hints), await self._index.get(request)
        repeated = same and await self._open_at(same)
        if same and repeated:
            # With no retry header, it is a retry only if no other conversation has this history.
            is_alone = last and last.conversation == same.conversation
            if is_alone or hints.is_retry or hints.idempotency_key:
                is_sure = bool(same.follows or hints.user or hints.idempotency_key)
                return placed(repeated, same.follows, is_sure)
        may_repeat = (repeated or same == _AMBIGUOUS) and hints.is_retry is not False
        if last and not may_repeat and (claim := await self._open_at(last)):
            return placed(claim, last.id)
        claim = await self._begin(secrets.token_hex(_ID_LENGTH // 2), None)
        assert claim
        return placed(claim, None)

    async def _last_reply(self, hints: ConversationHints) -> Turn | None:
        if hints.previous:
            stored = hints.previous.attributes.get("turn")
            return stored and Turn(**stored)
        replies = [n for n, each in enumerate(hints.messages, 1) if each["role"] == "assistant"]
        history = _history(hints.user, hints.messages[: replies[-1]]) if replies else None
        return await self._index.get(history) if history else None

    async def _register(
        self, key: str, turn: Turn, clashes: Callable[[Turn], Awaitable[object]]
    ) -> None:
        other = await self._index.get(key) or turn
        if other == _AMBIGUOUS or (
            other.conversation != turn.conversation and await clashes(other)
        ):
            turn = _AMBIGUOUS
        await self._index.put(key, turn)

    async def _is_latest(self, turn: Turn) -> bool:
        """Whether its conversation has gone no further than this turn, or a retry of it."""
        in_flight = self._in_flight.get(turn.conversation)
        latest = in_flight[-1] if in_flight else await self._index.get(turn.conversation)
        return not latest or latest.request == turn.request

    async def _open_at(self, turn: Turn) -> Claim | None:
        is_latest = turn != _AMBIGUOUS and await self._is_latest(turn)
        return await self._open(turn.conversation) if is_latest else None

    async def _begin(self, id: str, name: str | None) -> Claim | None:
        if self._store:
            await self._store.enqueue([self._rollout(id, name)])  # unless it is there already
            await self._store.claim(self._run, "host", 1000, _LEASE)
        return await self._open(id)

    async def _open(self, id: str) -> Claim | None:
        """The conversation's claim, or None once it has its reward."""
        if not (store := self._store):
            return Claim(self._rollout(id, None), Attempt(id, id, 1, "host", "running", 0.0), "")
        (rollout,), (attempt, *_) = await store.rollouts([id]), await store.attempts(id)
        return Claim(rollout, attempt, "") if rollout.status == "running" else None

    def _rollout(self, id: str, name: str | None) -> Rollout:
        return Rollout(id, self._run, {RECORDED: name or id}, "eval", resources={"llm": 0})


def _conversation_of(call_id: str) -> str:
    return call_id[:_ID_LENGTH]


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:_ID_LENGTH]


def _history(user: object, messages: Sequence[Message]) -> str:
    said = [
        (m["role"], m.get("content") or "", [call.get("id") for call in m.get("tool_calls") or ()])
        for m in messages
    ]
    return _digest([user, said])


def _abandoned(calls: list[Span], rewarded: str) -> list[Span]:
    """The calls that a retry replaced: neither ancestors nor descendants of the rewarded one."""
    turns = {
        call.id: Turn(**call.attributes["turn"]) for call in calls if "turn" in call.attributes
    }

    def leading_to(id: str | None) -> set[str]:
        line = set()
        while id in turns:
            line.add(id)
            id = turns[id].follows
        return line

    if rewarded not in turns:  # the conversation's own id stands for its latest reply
        kept = leading_to(next(reversed(turns), None))
    elif turns[rewarded].follows or all(turn.is_sure for turn in turns.values()):
        kept = next(line for line in map(leading_to, reversed(turns)) if rewarded in line)
    else:
        kept = {rewarded}
    return [call for call in calls if call.id in turns and call.id not in kept]


def _undelivered(call: Span) -> Span:
    about = {"id": secrets.token_hex(8), "kind": "undelivered", "attributes": {"call": call.id}}
    return dataclasses.replace(call, **about)
