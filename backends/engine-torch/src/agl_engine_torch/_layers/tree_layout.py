"""Splits a prefix tree's attention mask into blocks, so that the large ones need no mask.

Tokens are in depth-first order, so the queries that see a key form one range. A chain of tokens
with no branch is plain causal attention, and every token below the chain sees all of it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

# A kernel call's overhead, in (query, key) pairs. Two blocks merge if that wastes fewer pairs.
_PAIRS_PER_CPU_CALL = 2**11
_PAIRS_PER_CALL = 2**16
_MAX_MASKED_PAIRS = 2**18
_WINDOW_QUERIES = 512
# The CPU's kernel skips masked work only in steps of 512 keys, so it gets shorter chunks.
_CPU_CHUNK = 128

Run = tuple[Sequence[int] | np.ndarray, int]
"""One sequence: the index of each of its keys, and how many at its end are new queries."""


@dataclass(frozen=True)
class MaskBlock:
    queries: slice
    keys: slice
    kind: Literal["full", "causal", "masked"]


class TreeLayout:
    """`runs` are in sorted order. The first `cached` keys come from earlier passes."""

    def __init__(self, runs: Sequence[Run], cached: int, device: torch.device) -> None:
        self.cached = cached
        size = cached + sum(count for _, count in runs)
        self._first = np.concatenate([np.full(cached, size), np.arange(size - cached)])
        self._end, self._positions = np.zeros((2, size), np.int64)
        done = 0
        for places, count in runs:
            if count:
                path = np.asarray(places)
                self._first[path] = np.minimum(self._first[path], np.maximum(path - cached, done))
                self._end[path] = done = done + count
                self._positions[path] = np.arange(len(path))
        self.table = torch.from_numpy(np.stack([self._first, self._end, self._positions]))
        self.table = self.table.to(device)
        """For each key: the first query that sees it, the one after the last, and its position."""
        self._on_cpu = self.table.is_cpu
        self._blocks: dict[int | None, list[MaskBlock]] = {}

    def blocks(self, window: int | None) -> list[MaskBlock]:
        if window not in self._blocks:
            cuts = (self._cut_to_window(block, window) for block in self._merged())
            self._blocks[window] = [block for cut in cuts for block in cut]
        return self._blocks[window]

    def masked(self, block: MaskBlock, window: int | None) -> torch.Tensor:
        """[query, key]: True where the query does not see the key."""
        first, end, positions = self.table[:, block.keys]
        queries = torch.arange(block.queries.start, block.queries.stop, device=end.device)[:, None]
        masked = (queries < first) | (queries >= end)
        if window:
            masked |= self.table[2, queries + self.cached] - positions >= window
        return masked

    def _chains(self) -> Iterator[tuple[int, int]]:
        """Ranges of keys with no branch among them."""
        cached = self.cached
        breaks = np.diff(self._end) != 0
        breaks[:cached] |= np.diff(self._first)[:cached] != 0
        bounds = sorted({0, cached, len(self._end), *(np.flatnonzero(breaks) + 1).tolist()})
        return zip(bounds, bounds[1:], strict=False)  # noqa: RUF007

    def _merged(self) -> Iterator[MaskBlock]:
        spare = _PAIRS_PER_CPU_CALL if self._on_cpu else _PAIRS_PER_CALL
        blocks: list[MaskBlock] = []
        for start, stop in self._chains():
            queries = slice(int(self._first[start]), int(self._end[start]))
            kind = "full" if start < self.cached else "causal"
            block = MaskBlock(queries, slice(start, stop), kind)
            if blocks:
                last = blocks[-1].queries
                span = slice(min(last.start, queries.start), max(last.stop, queries.stop))
                both = MaskBlock(span, slice(blocks[-1].keys.start, stop), "masked")
                apart = _pairs(blocks[-1]) + _pairs(block) + spare
                if _pairs(both) <= min(apart, _MAX_MASKED_PAIRS):
                    blocks[-1] = both
                    continue
            blocks.append(block)
        for block in blocks:
            yield from self._split_causal(block) if block.kind == "causal" else [block]

    def _split_causal(self, block: MaskBlock) -> Iterator[MaskBlock]:
        """Kernels align a causal mask that is not square differently: top left or bottom right."""
        queries, keys, length = block.queries, block.keys, block.keys.stop - block.keys.start
        if self._on_cpu:  # its diagonal starts at the top left, as ours does
            step = _CPU_CHUNK if length <= 1024 else length
            for at in range(0, length, step):
                some = slice(keys.start + at, min(keys.start + at + step, keys.stop))
                yield MaskBlock(slice(queries.start + at, queries.stop), some, "causal")
            return
        yield MaskBlock(slice(queries.start, queries.start + length), keys, "causal")
        if queries.start + length < queries.stop:
            yield MaskBlock(slice(queries.start + length, queries.stop), keys, "full")

    def _cut_to_window(self, block: MaskBlock, window: int | None) -> Iterator[MaskBlock]:
        at, keys = self._positions[self.cached :], self._positions[block.keys]
        if not window or at[block.queries].max() - keys.min() < window:
            yield block
            return
        for start in range(block.queries.start, block.queries.stop, _WINDOW_QUERIES):
            queries = slice(start, min(start + _WINDOW_QUERIES, block.queries.stop))
            near = (keys > at[queries].min() - window) & (self._first[block.keys] < queries.stop)
            if len(found := np.flatnonzero(near) + block.keys.start):
                yield MaskBlock(queries, slice(int(found[0]), int(found[-1]) + 1), "masked")


def _pairs(block: MaskBlock) -> int:
    return (block.queries.stop - block.queries.start) * (block.keys.stop - block.keys.start)
