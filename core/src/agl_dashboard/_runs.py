"""Which runs the dashboard shows, and what it knows of each besides its rollouts."""

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Mapping

from agl.plugin import Rollout, Store, StoredRun
from agl_dashboard._listing import Listing

_MOST_LISTED = 100
_MOST_OPEN = 8


class ShownRun(StoredRun):
    @functools.cached_property
    def listing(self) -> Listing:
        return Listing(self.store, self.id)


class Runs:
    """The runs given to `agl ui`, or else the latest runs in a server's store."""

    def __init__(self, store: Store | None = None, given: Mapping[str, ShownRun] = {}) -> None:
        self.has_older = False
        """Whether the store holds more runs than are listed."""
        self._store = store
        self._runs = dict(given)
        self._opened: OrderedDict[str, ShownRun] = OrderedDict()

    async def listed(self) -> dict[str, ShownRun]:
        """By the key that links use."""
        if store := self._store:
            ids = await store.runs(_MOST_LISTED + 1)
            self.has_older = len(ids) > _MOST_LISTED
            self._runs = {id: self._known(store, id) for id in ids[:_MOST_LISTED]}
        for run in self._runs.values():
            if not run.settings:
                await run.read_settings()
        return self._runs

    async def open(self, key: str) -> ShownRun:
        """Raises KeyError. Only a few runs keep their listings in memory."""
        run, store = self._runs.get(key), self._store
        # A server that has no run yet shows an empty one.
        if store and not run and (not key or await store.scan(key, limit=1)):
            run = self._known(store, key)
        if not run:
            raise KeyError(f"no run {key}")
        if run.folder and run.folder.is_gone:
            raise KeyError(f"{run.name} was deleted or replaced; start agl ui again")
        self._opened[key] = run
        self._opened.move_to_end(key)
        if store and len(self._opened) > _MOST_OPEN:
            vars(self._opened.popitem(last=False)[1]).pop("listing", None)
        await run.read_settings()  # resuming may change them
        return run

    async def rollout(self, id: str) -> tuple[ShownRun, Rollout]:
        """In whichever run it is. Raises KeyError."""
        if store := self._store:
            (found,) = await store.rollouts([id])
            return self._known(store, found.run), found
        for run in self._runs.values():
            with contextlib.suppress(KeyError):
                if (found := (await run.store.rollouts([id]))[0]).run == run.id:
                    return run, found
        raise KeyError(f"no rollout {id}")

    def _known(self, store: Store, id: str) -> ShownRun:
        return self._runs.get(id) or self._opened.get(id) or ShownRun(store, id)
