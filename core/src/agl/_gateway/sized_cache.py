"""A cache whose limit is in bytes: one call with a screenshot weighs as much as a thousand."""

from collections import OrderedDict
from typing import Generic, TypeVar

V = TypeVar("V")
_ENTRY_BYTES = 1000


class SizedCache(Generic[V]):
    def __init__(self, most_bytes: int) -> None:
        self._room = most_bytes
        self._entries: OrderedDict[str, tuple[V, int]] = OrderedDict()

    def get(self, key: str) -> V | None:
        return self._entries[key][0] if key in self._entries else None

    def put(self, key: str, value: V, size: int = 0) -> list[str]:
        """Returns the keys that were dropped to make room, oldest first."""
        self.drop(key)
        self._entries[key] = value, size + _ENTRY_BYTES
        self._room -= size + _ENTRY_BYTES
        dropped = []
        while self._room < 0:
            dropped.append(next(iter(self._entries)))
            self.drop(dropped[-1])
        return dropped

    def drop(self, key: str) -> None:
        if key in self._entries:
            self._room += self._entries.pop(key)[1]
