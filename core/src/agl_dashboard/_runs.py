"""Which runs the dashboard shows, and what it knows of each besides its rollouts."""

import functools
from collections import OrderedDict
from collections.abc import Mapping

from agl.plugin import Store, StoredRun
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
        self._store = store
        self._runs = dict(given)
        self._opened: OrderedDict[str, ShownRun] = OrderedDict()

    async def listed(self) -> dict[str, ShownRun]:
        """By the key that links use."""
        if store := self._store:
            ids = await store.runs(_MOST_LISTED)
            self._runs = {id: self._runs.get(id) or ShownRun(store, id) for id in ids}
        for run in self._runs.values():
            if not run.settings:
                await run.read_settings()
        return self._runs

    async def open(self, key: str) -> ShownRun:
        """Raises KeyError. Only a few runs keep their listings in memory."""
        run = (
            ShownRun(self._store, key) if self._store and key not in self._runs else self._runs[key]
        )
        self._opened[key] = self._opened.pop(key, run)
        if self._store and len(self._opened) > _MOST_OPEN:
            vars(self._opened.popitem(last=False)[1]).pop("listing", None)
        return self._opened[key]

    def stores(self) -> list[Store]:
        return [self._store] if self._store else [run.store for run in self._runs.values()]
