"""Cuts attention over a prefix tree into rectangles, of which the large ones need no mask.

Tokens come each before its descendants, so the queries that see a key are one range. A stretch
with no branch is then plain causal attention, and all below it sees the whole of it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

# A call's own cost, in pairs of a query and a key. Rectangles merge if that wastes fewer.
_PAIRS_PER_CPU_CALL = 2**11
_PAIRS_PER_CALL = 2**16
_MOST_MASKED_PAIRS = 2**18
_WINDOW_QUERIES = 512
# The CPU's kernel skips nothing within 512 keys, so it gets shorter stretches.
_CPU_STRETCH = 128


@dataclass(frozen=True)
class Part:
    queries: slice
    keys: slice
    kind: Literal["full", "causal", "masked"]


class Layout:
    """Each run is (the places of a path's keys, how many at its end are queries).

    Runs are in sorted order. The keys of earlier passes have the first `earlier` places.
    """

    def __init__(
        self,
        runs: Sequence[tuple[Sequence[int] | np.ndarray, int]],
        earlier: int,
        device: torch.device,
    ) -> None:
        self.earlier, self._device = earlier, device
        self._on_cpu = device.type == "cpu"
        size = earlier + sum(count for _, count in runs)
        self._first = np.concatenate([np.full(earlier, size), np.arange(size - earlier)])
        self._end, self._positions = np.zeros((2, size), np.int64)
        done = 0
        for places, count in runs:
            if count:
                path = np.asarray(places)
                self._first[path] = np.minimum(self._first[path], np.maximum(path - earlier, done))
                self._end[path] = done = done + count
                self._positions[path] = np.arange(len(path))
        self.table = torch.from_numpy(np.stack([self._first, self._end, self._positions]))
        self.table = self.table.to(device)
        """For each key: the first query that sees it, the one after the last, and its position."""
        self._parts: dict[int | None, list[Part]] = {}

    def parts(self, window: int | None) -> list[Part]:
        if window not in self._parts:
            parts = self._merged()
            self._parts[window] = [cut for part in parts for cut in self._within(part, window)]
        return self._parts[window]

    def hidden(self, part: Part, window: int | None) -> torch.Tensor:
        """[query, key]"""
        first, end, positions = self.table[:, part.keys]
        queries = torch.arange(part.queries.start, part.queries.stop, device=self._device)[:, None]
        hidden = (queries < first) | (queries >= end)
        if window:
            hidden |= self.table[2, queries + self.earlier] - positions >= window
        return hidden

    def _stretches(self) -> Iterator[tuple[int, int]]:
        """Ranges of keys with no branch among them."""
        earlier = self.earlier
        breaks = np.diff(self._end) != 0
        breaks[:earlier] |= np.diff(self._first)[:earlier] != 0
        bounds = sorted({0, earlier, len(self._end), *(np.flatnonzero(breaks) + 1).tolist()})
        return zip(bounds, bounds[1:], strict=False)  # noqa: RUF007

    def _merged(self) -> Iterator[Part]:
        spare = _PAIRS_PER_CPU_CALL if self._on_cpu else _PAIRS_PER_CALL
        parts: list[Part] = []
        for start, stop in self._stretches():
            queries = slice(int(self._first[start]), int(self._end[start]))
            part = Part(queries, slice(start, stop), "full" if start < self.earlier else "causal")
            if parts:
                last = parts[-1].queries
                span = slice(min(last.start, queries.start), max(last.stop, queries.stop))
                both = Part(span, slice(parts[-1].keys.start, stop), "masked")
                if _pairs(both) <= min(
                    _pairs(parts[-1]) + _pairs(part) + spare, _MOST_MASKED_PAIRS
                ):
                    parts[-1] = both
                    continue
            parts.append(part)
        for part in parts:
            yield from self._squared(part) if part.kind == "causal" else [part]

    def _squared(self, part: Part) -> Iterator[Part]:
        """Kernels disagree on where the diagonal of an oblong lies."""
        queries, keys, length = part.queries, part.keys, part.keys.stop - part.keys.start
        if self._on_cpu:  # its diagonal starts at the top left, as ours does
            step = _CPU_STRETCH if length <= 1024 else length
            for at in range(0, length, step):
                some = slice(keys.start + at, min(keys.start + at + step, keys.stop))
                yield Part(slice(queries.start + at, queries.stop), some, "causal")
            return
        yield Part(slice(queries.start, queries.start + length), keys, "causal")
        if queries.start + length < queries.stop:
            yield Part(slice(queries.start + length, queries.stop), keys, "full")

    def _within(self, part: Part, window: int | None) -> Iterator[Part]:
        at, keys = self._positions[self.earlier :], self._positions[part.keys]
        if not window or at[part.queries].max() - keys.min() < window:
            yield part
            return
        for start in range(part.queries.start, part.queries.stop, _WINDOW_QUERIES):
            queries = slice(start, min(start + _WINDOW_QUERIES, part.queries.stop))
            near = (keys > at[queries].min() - window) & (self._first[part.keys] < queries.stop)
            if len(found := np.flatnonzero(near) + part.keys.start):
                yield Part(queries, slice(int(found[0]), int(found[-1]) + 1), "masked")


def _pairs(part: Part) -> int:
    return (part.queries.stop - part.queries.start) * (part.keys.stop - part.keys.start)
