"""Reads all of a run's rollouts, a page at a time."""

from collections.abc import AsyncIterator

from agl._contracts.rollouts import Filter, Mode, Rollout
from agl._contracts.store import StoreReader


async def scan(
    store: StoreReader, run: str, mode: Mode | None = None, step: int | None = None
) -> AsyncIterator[Rollout]:
    after = None
    while page := await store.scan(run, Filter(mode, step), after=after):
        for rollout in page:
            yield rollout.blended()
        after = page[-1].id
