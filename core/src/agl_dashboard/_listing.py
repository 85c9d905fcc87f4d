"""A small row for each rollout of a run, so that any store can be searched, sorted and counted."""

import asyncio
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from agl.plugin import Rollout, StoreReader, return_of

Order = Literal["newest", "highest", "lowest"]
AWAITING_REVIEW = "awaiting_review"
_PAGE = 2000


class Row(NamedTuple):
    id: str
    mode: str
    step: int
    group: int
    status: str
    dropped: str | None
    reward: float | None
    text: str
    """The task's values, case-folded. A group's rows share the string."""


@dataclass(frozen=True)
class Search:
    mode: str | None = None
    step: int | None = None
    status: str | None = None
    dropped: str | None = None
    text: str = ""
    least: float | None = None
    most: float | None = None
    order: Order = "newest"


class Listing:
    def __init__(self, store: StoreReader, run: str) -> None:
        self._store = store
        self._run = run
        self._rows: dict[str, Row] = {}
        self._unsettled: set[str] = set()
        self._counts: Any = None
        self._interrupted = 0
        self._lock = asyncio.Lock()

    async def find(self, search: Search) -> list[Row]:
        rows = list(reversed((await self._current()).values()))
        for name in ("mode", "step", "status", "dropped"):
            if (wanted := getattr(search, name)) is not None:
                rows = [row for row in rows if getattr(row, name) == wanted]
        if text := search.text.casefold():
            rows = [row for row in rows if text in row.text]
        if search.least is not None:
            rows = [row for row in rows if row.reward is not None and row.reward >= search.least]
        if search.most is not None:
            rows = [row for row in rows if row.reward is not None and row.reward <= search.most]
        if search.order != "newest":
            sign = -1 if search.order == "highest" else 1
            rows.sort(key=lambda row: (row.reward is None, sign * (row.reward or 0)))
        return rows

    async def _current(self) -> dict[str, Row]:
        store, run = self._store, self._run
        async with self._lock:
            counts = [await store.count(run, "status"), await store.count(run, "dropped")]
            if counts == self._counts:
                return self._rows
            # Only resuming changes rollouts that had settled, and it marks them so.
            if (interrupted := counts[1].get("interrupted", 0)) != self._interrupted:
                self._rows, self._unsettled, self._interrupted = {}, set(), interrupted
            unsettled = list(self._unsettled)
            for start in range(0, len(unsettled), _PAGE):
                self._add(await store.rollouts(unsettled[start : start + _PAGE]))
            while page := await store.scan(
                run, after=next(reversed(self._rows), None), limit=_PAGE
            ):
                self._add(page)
            self._counts = counts
            return self._rows

    def _add(self, rollouts: list[Rollout]) -> None:
        for each in rollouts:
            text = sys.intern("\0".join(_values(each.task)).casefold())
            fields = (each.id, each.mode, each.step, each.group, each.status, each.dropped)
            self._rows[each.id] = Row(*fields, return_of(each.blended()), text)
            waits = each.mode == "train" and not each.trained
            waits = waits and each.dropped in (None, AWAITING_REVIEW)
            if waits or each.status in ("queued", "running"):
                self._unsettled.add(each.id)
            else:
                self._unsettled.discard(each.id)


def _values(node: Any) -> Iterator[str]:
    if isinstance(node, dict | list):
        for item in node.values() if isinstance(node, dict) else node:
            yield from _values(item)
    elif node is not None:
        yield str(node)
