"""Waits for rollouts to end. However many wait at once, the store is polled once."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from agl._contracts.rollouts import Rollout
from agl._contracts.store import TrainerStore

_POLL_SECONDS = 0.02
_MOST_UNSEEN = 64


@dataclass(eq=False)
class _Wait:
    ids: set[str]
    """The rollouts that are not yet known to have ended."""
    ended: dict[str, Rollout]


class Waiter:
    def __init__(
        self,
        store: TrainerStore,
        run: str,
        has_failed: Callable[[], object],
        forget: Callable[[list[str]], None],
    ) -> None:
        """`forget` is told of rollouts soon after they end."""
        self._forget = forget
        self._store = store
        self._run = run
        self._has_failed = has_failed
        self._waits: set[_Wait] = set()
        self._polling: asyncio.Task[int] | None = None

    async def wait(self, ids: list[str], show: Callable[[int], None]) -> list[Rollout]:
        """`show` is told how many of the run's rollouts are unfinished."""
        self._waits.add(wait := _Wait(set(ids), {}))
        try:
            while wait.ids and not self._has_failed():
                if not self._polling or self._polling.done():
                    self._polling = asyncio.create_task(self._poll())
                show(await asyncio.shield(self._polling))
        finally:
            self._waits.remove(wait)
            if self._polling and not self._waits:
                self._polling.cancel()
                self._polling = None
        if wait.ids:
            await self._store.rewind(self._run, None)
            return await self._store.rollouts(ids)
        return [wait.ended[id] for id in ids]

    async def _poll(self) -> int:
        await asyncio.sleep(_POLL_SECONDS)
        await self._store.expire(self._run)
        unfinished = await self._store.unfinished(self._run)
        owners = {id: wait for wait in self._waits for id in wait.ids}
        # Reading costs more than counting, so read only if many have ended or a wait may be over.
        enough = min(
            [max(_MOST_UNSEEN, len(owners) // 100), *(len(w.ids) for w in self._waits if w.ids)]
        )
        if owners and len(owners) - unfinished >= enough:
            read = await self._store.rollouts(list(owners))
            ended = [rollout for rollout in read if rollout.status not in ("queued", "running")]
            for rollout in ended:
                owners[rollout.id].ids.remove(rollout.id)
                owners[rollout.id].ended[rollout.id] = rollout
            self._forget([rollout.id for rollout in ended])
        return unfinished
