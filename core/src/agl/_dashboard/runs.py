"""Which runs the dashboard shows, and what it knows of each besides its rollouts."""

import contextlib
import functools
import json
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from agl._dashboard.listing import Listing
from agl._interfaces import Store
from agl._types import ABOUT

_MOST_LISTED = 100
_MOST_OPEN = 8


class ShownRun:
    def __init__(
        self, store: Store, id: str, name: str = "", settings: Mapping[str, Any] = {}
    ) -> None:
        self.store = store
        self.id = id
        self.name = name
        self.settings = settings

    @functools.cached_property
    def listing(self) -> Listing:
        return Listing(self.store, self.id)

    async def read_about(self) -> None:
        """A run of the first release stored none, and is known by its folder or its id."""
        with contextlib.suppress(KeyError):
            about = json.loads((await self.store.resource(self.id, ABOUT, 0)).value)
            self.name, self.settings = self.name or about["name"], about["settings"]


class Runs:
    """Those that are given, or else the latest in a server's store."""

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
                await run.read_about()
        return self._runs

    async def open(self, key: str) -> ShownRun:
        """Raises KeyError. Only a few runs keep their listings in memory."""
        run = self._runs.get(key) or (self._store and ShownRun(self._store, key))
        if not run:
            raise KeyError(key)
        self._opened[key] = self._opened.pop(key, run)
        if self._store and len(self._opened) > _MOST_OPEN:
            vars(self._opened.popitem(last=False)[1]).pop("listing", None)
        return self._opened[key]

    def stores(self) -> list[Store]:
        return [self._store] if self._store else [run.store for run in self._runs.values()]
