"""The keys and values of the rows in flight, laid out so that a step copies none of them.

A few rows that share most of their tokens sit in one block, which holds each of those tokens
once. A row's history is copied in from the prefix cache when it sits down, and then grows in place.
"""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from agl_engine_torch._cursor import Cursor
from agl_engine_torch._network import Network
from agl_engine_torch._prefixes import Prefixes

# Every query is multiplied by all of its block's keys, so rows with more of their own sit apart.
_OWN_TOKENS = 128
_SPARE_TOKENS = 32


@dataclass
class _Block:
    seats: list[Cursor | None]
    columns: dict[int, int] = field(default_factory=dict)
    """By slot."""

    def shared(self, path: list[int]) -> int:
        return bisect.bisect(range(len(path)), False, key=lambda i: path[i] not in self.columns)

    def rows(self) -> int:
        return len(self.seats) - self.seats.count(None)


class Blocks:
    def __init__(self, prefixes: Prefixes, most_tokens: int, network: Network) -> None:
        # The compiled kernel skips the keys that are another row's alone.
        self.block_rows = 16 if network.native else 8
        self._prefixes, self._most_tokens, self._device = prefixes, most_tokens, network.device
        self._memory: dict[int, Tensor] = {}
        self.layers: dict[int, Tensor] = {}
        """[block, head, column, a key and then its value]"""
        self.visible = torch.empty(0)
        """[seat, column]"""
        self.positions = torch.empty(0)
        """[block, column]"""
        self.builds = 0
        self.forget()

    def forget(self) -> None:
        self.seats: dict[Cursor, int] = {}
        self.width = self._peak = 0
        self._blocks: list[_Block] = []
        self._is_full = False

    def seat(self, cursors: Sequence[Cursor]) -> list[Cursor]:
        """Returns those that have a seat, and room for one more token. The oldest always has."""
        for cursor in self.seats.keys() - set(cursors):
            block, seat = divmod(self.seats.pop(cursor), self.block_rows)
            self._blocks[block].seats[seat], self._is_full = None, False
        new = [] if self._is_full else [cursor for cursor in cursors if cursor not in self.seats]
        placed = [self._place(cursor, self.width) for cursor in _sorted(new)]
        self._peak = max(self._peak, len(self.seats))
        if (
            len(self._blocks) > len(self.positions)
            or any(len(each.columns) + each.rows() > self.width for each in self._blocks)
            or 2 * len(self.seats) < self._peak
        ):
            self._build(cursors)
        elif placed:
            self._fill(placed)
        return [cursor for cursor in cursors if cursor in self.seats]

    def column(self, block: int, slot: int) -> int:
        columns = self._blocks[block].columns
        return columns.setdefault(slot, len(columns))

    def longest(self) -> int:
        return max(len(block.columns) for block in self._blocks if block.rows())

    def _place(self, cursor: Cursor, width: int) -> tuple[Cursor, int]:
        """Returns it, and how much of its path its block had already."""
        path, best, shared = cursor.slots, None, -1
        for index, block in enumerate(self._blocks):
            if None in block.seats and (common := block.shared(path)) > shared:
                own = len(path) - common
                fits = len(block.columns) + own + self.block_rows <= width
                if fits and own <= max(_OWN_TOKENS, common):
                    best, shared = index, common
        if best is None:
            best = next((i for i, b in enumerate(self._blocks) if not b.rows()), len(self._blocks))
            self._blocks[best : best + 1], shared = [_Block([None] * self.block_rows)], 0
        block = self._blocks[best]
        start = len(block.columns)
        block.columns.update(zip(path[shared:], range(start, start + len(path)), strict=False))
        block.seats[seat := block.seats.index(None)] = cursor
        self.seats[cursor] = best * self.block_rows + seat
        return cursor, shared

    def _build(self, cursors: Sequence[Cursor]) -> None:
        """With room to spare, so that this happens ever more seldom."""
        seated = list(cursors)
        while True:
            self.forget()
            limit = 2 * max(len(cursor.slots) for cursor in seated) + self.block_rows * _OWN_TOKENS
            placed = [self._place(cursor, limit) for cursor in _sorted(seated)]
            longest = max(len(b.columns) + b.rows() * _SPARE_TOKENS for b in self._blocks)
            count, width = len(self._blocks) * 9 // 8, -(-longest * 9 // 8 // 64) * 64
            if count * width <= self._most_tokens or len(seated) == 1:
                break
            seated = seated[: len(seated) * 3 // 4]
        self.width, self._peak, self._is_full = width, len(seated), len(seated) < len(cursors)
        self.builds += 1
        self.layers.clear()
        for layer, pool in self._prefixes.layers.items():
            _, heads, depth = pool.shape
            size = count * heads * width * depth
            if len(self._memory.get(layer, ())) < size:
                # Zeros, since what is masked must still be finite.
                self._memory[layer] = pool.new_zeros(size)
            self.layers[layer] = self._memory[layer][:size].view(count, heads, width, depth)
        self.visible = torch.zeros(
            count * self.block_rows, width, dtype=torch.bool, device=self._device
        )
        self.positions = torch.zeros(count, width, dtype=torch.long, device=self._device)
        self._fill(placed)

    def _fill(self, placed: list[tuple[Cursor, int]]) -> None:
        visible, copies = np.zeros((len(placed), self.width), bool), []
        for row, (cursor, shared) in enumerate(placed):
            block, path = self.seats[cursor] // self.block_rows, cursor.slots
            columns = np.fromiter(map(self._blocks[block].columns.__getitem__, path), np.int64)
            visible[row, columns] = True
            table = [np.full(len(path), block), columns, path, np.arange(len(path))]
            copies.append(np.stack(table)[:, shared:])
        seats = [self.seats[cursor] for cursor, _ in placed]
        self.visible[seats] = torch.from_numpy(visible).to(self._device)
        table = torch.from_numpy(np.concatenate(copies, 1)).to(self._device)
        blocks, columns, slots, positions = table
        self.positions[blocks, columns] = positions
        for layer, pool in self._prefixes.layers.items():
            self.layers[layer].transpose(1, 2)[blocks, columns] = pool.index_select(0, slots)


def _sorted(cursors: Sequence[Cursor]) -> list[Cursor]:
    """Neighbours in this order share the most."""
    return sorted(cursors, key=lambda cursor: cursor.tokens)
