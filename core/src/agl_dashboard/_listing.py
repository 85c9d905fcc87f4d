"""A small row for each rollout of a run, so that any store can be searched, sorted and counted."""

import asyncio
import re
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from agl.plugin import Rollout, RunState, StoreReader, lessons
from agl.serving import Mode

Order = Literal["newest", "highest", "lowest"]
Answer = Literal["right", "wrong"]
AWAITING_REVIEW = "awaiting_review"
_PAGE = 2000
# A rollout's id or its start. A recorded reply's id holds that of its conversation.
_ID = re.compile(r"(?:[a-z]+[-_])?([0-9a-f]{24})[0-9a-f]{8}(?:_\d+)?|([\w-]{6,})")
_REST = 3  # times as long as a refresh took, so that a live run's store is mostly left alone


class Row(NamedTuple):
    id: str
    mode: str
    step: int
    group: int
    status: str
    dropped: str | None
    failure: str | None
    reward: float | None
    answer: Answer | None
    text: str
    """The task's values, case-folded. A group's rows share the string."""


@dataclass(frozen=True)
class Search:
    mode: Mode | None = None
    step: int | None = None
    group: int | None = None
    status: str | None = None
    dropped: str | None = None
    failure: str | None = None
    answer: Answer | None = None
    text: str = ""
    least: float | None = None
    most: float | None = None
    order: Order = "newest"


class Listing:
    def __init__(self, store: StoreReader, run: str) -> None:
        self._store = store
        self._run = run
        self._rows: dict[str, Row] = {}
        self._unsettled: dict[str, None] = {}
        self._said: dict[str, tuple[str, ...]] = {}
        """What was said in each recorded conversation, case-folded."""
        self._unread: dict[str, str] = {}
        """The attempt of each that may have gone on since `_said` was read."""
        self._basis: Any = None
        self._seen: Any = None
        self._due = 0.0
        self._lock = asyncio.Lock()

    async def find(self, search: Search, now: RunState) -> list[Row]:
        async with self._lock:
            await self._refresh(now, with_words=bool(search.text))
        rows = list(reversed(self._rows.values()))
        for name in ("mode", "step", "group", "status", "dropped", "failure", "answer"):
            if (wanted := getattr(search, name)) is not None:
                rows = [row for row in rows if getattr(row, name) == wanted]
        if text := search.text.strip().casefold():
            rows = list(self._matching(rows, text))
        if search.least is not None:
            rows = [row for row in rows if row.reward is not None and row.reward >= search.least]
        if search.most is not None:
            rows = [row for row in rows if row.reward is not None and row.reward <= search.most]
        if search.order != "newest":
            sign = -1 if search.order == "highest" else 1
            rows.sort(key=lambda row: (row.reward is None, sign * (row.reward or 0)))
        return rows

    def _matching(self, rows: list[Row], text: str) -> Iterator[Row]:
        id = (found := _ID.fullmatch(text)) and (found[1] or found[2])
        reason = text.replace(" ", "_")
        for row in rows:
            is_named = (id and row.id.startswith(id)) or reason in (row.dropped, row.failure)
            if is_named or any(text in each for each in (row.text, *self._said.get(row.id, ()))):
                yield row

    async def _refresh(self, now: RunState, *, with_words: bool) -> None:
        store, run, began = self._store, self._run, time.monotonic()
        dropped = await store.count(run, "dropped")
        # Only resuming changes rollouts that had settled: it marks them so, or changes a setting.
        if (basis := (dropped.get("interrupted"), now.options)) != self._basis:
            self._rows, self._unsettled, self._basis, self._seen = {}, {}, basis, None
        seen = (now.state, now.since, dropped, await store.count(run, "status"))
        # A reward's parts, and a conversation's next turn, change no count.
        if is_due := seen != self._seen or (now.state == "running" and began >= self._due):
            unsettled = list(self._unsettled)
            for start in range(0, len(unsettled), _PAGE):
                self._add(await store.rollouts(unsettled[start : start + _PAGE]), now)
            while page := await store.scan(
                run, after=next(reversed(self._rows), None), limit=_PAGE
            ):
                self._add(page, now)
            self._seen = seen
        for id, attempt in list(self._unread.items()) if with_words else ():
            self._said[id] = await _words(store, attempt)
            del self._unread[id]
        if is_due:
            self._due = time.monotonic() + _REST * (time.monotonic() - began)

    def _add(self, rollouts: list[Rollout], now: RunState) -> None:
        for each in rollouts:
            *counted, verdict = now.result_of(each)
            answer = verdict and ("right" if verdict == "right" else "wrong")
            text = sys.intern("\0".join(_values(each.task)).casefold())
            fields: Any = (each.id, each.mode, each.step, each.group, *counted, answer, text)
            self._rows[each.id] = Row._make(fields)
            if each.is_from_use and each.attempt_id:
                self._unread[each.id] = each.attempt_id
            if _may_change(each, now):
                self._unsettled[each.id] = None
            else:
                self._unsettled.pop(each.id, None)


def _may_change(rollout: Rollout, now: RunState) -> bool:
    if rollout.status in ("queued", "running") or now.options_for(rollout).awaits_parts(rollout):
        return True
    waits = rollout.dropped in (None, AWAITING_REVIEW, rollout.reason)  # a failure may yet train
    return rollout.mode == "train" and not rollout.trained and waits


async def _words(store: StoreReader, attempt: str) -> tuple[str, ...]:
    """A stored call holds only its new messages. Conversations share those that they repeat."""
    texts = []
    for span in await store.spans(attempt):
        replies = [choice["message"] for choice in span.attributes.get("choices", ())]
        for message in (*span.attributes.get("messages", ()), *replies):
            calls = [call.get("function") for call in message.get("tool_calls") or ()]
            texts += [lessons.text_of(message), *_values(calls)]
    return tuple({sys.intern(text.casefold()) for text in texts})


def _values(node: Any) -> Iterator[str]:
    if isinstance(node, dict | list):
        for item in node.values() if isinstance(node, dict) else node:
            yield from _values(item)
    elif node is not None:
        yield str(node)
