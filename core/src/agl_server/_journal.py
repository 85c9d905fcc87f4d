"""A set of rollout ids that is kept in the store, and so outlasts the server."""

import asyncio
import itertools
import json
from collections.abc import Iterable

from agl import AGLError, UsageError
from agl.plugin import Resource, Store

_FORMAT = 1
_RUN = "agl.server"
_PAGE_IDS = 256


class Journal:
    """Each page is a version of one resource. Pages are reused, since none can be deleted."""

    def __init__(self, store: Store, name: str) -> None:
        self._store = store
        self._name = name
        self._pages: list[set[str]] = []
        self._page_of: dict[str, int] = {}
        self._unsaved: set[int] = set()
        self._saving = asyncio.Lock()

    @property
    def ids(self) -> list[str]:
        return list(self._page_of)

    def __contains__(self, id: str) -> bool:
        return id in self._page_of

    async def load(self) -> None:
        for number in itertools.count():
            try:
                page = json.loads((await self._store.resource(_RUN, self._name, number)).value)
            except KeyError:
                return
            if page["format"] != _FORMAT:
                raise UsageError(
                    f"the store's {self._name} has format {page['format']}: upgrade AGL"
                )
            self._pages.append(set(page["rollouts"]))
            self._page_of |= dict.fromkeys(page["rollouts"], number)

    async def add(self, ids: Iterable[str]) -> None:
        for id in set(ids).difference(self._page_of):
            has_room = (n for n, page in enumerate(self._pages) if len(page) < _PAGE_IDS)
            if (number := next(has_room, len(self._pages))) == len(self._pages):
                self._pages.append(set())
            self._pages[number].add(id)
            self._page_of[id] = number
            self._unsaved.add(number)
        await self.save()

    def remove(self, id: str) -> None:
        """The removal is stored at the next `save`."""
        if (number := self._page_of.pop(id, None)) is not None:
            self._pages[number].remove(id)
            self._unsaved.add(number)

    async def save(self) -> None:
        """If the store is down, the next call saves these pages."""
        async with self._saving:
            for number in sorted(self._unsaved):  # in order: `load` stops at a gap
                text = json.dumps({"format": _FORMAT, "rollouts": list(self._pages[number])})
                self._unsaved.remove(number)
                try:
                    await self._store.put_resource(
                        _RUN, Resource(self._name, "setting", text, number)
                    )
                except BaseException as error:
                    self._unsaved.add(number)
                    if isinstance(error, AGLError):
                        return
                    raise
