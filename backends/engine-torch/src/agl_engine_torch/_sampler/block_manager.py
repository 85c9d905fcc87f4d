"""The keys and values of running sequences, laid out so that a decoding step copies none of them.

A block holds up to 16 sequences that share most of their tokens, with one column for each distinct
token. A sequence's history is copied in from the prefix cache once, and then grows in place.
"""

import bisect
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from agl_engine_torch._model.runner import ModelRunner
from agl_engine_torch._sampler.prefix_cache import PrefixCache
from agl_engine_torch._sampler.sequence import Sequence

# Each query is multiplied by all keys of its block, so a sequence with more gets another block.
_MAX_OWN_TOKENS = 128
_SPARE_TOKENS = 32
_COPIED_AT_ONCE = 2048


@dataclass
class _Block:
    rows: list[Sequence | None]
    columns: dict[int, int] = field(default_factory=dict)
    """For each slot of the prefix cache that the block holds, its column."""

    def shared(self, path: list[int]) -> int:
        return bisect.bisect(range(len(path)), False, key=lambda i: path[i] not in self.columns)

    def occupied(self) -> int:
        return len(self.rows) - self.rows.count(None)


class BlockManager:
    def __init__(self, cache: PrefixCache, max_tokens: int, runner: ModelRunner) -> None:
        # The C++ kernel skips other sequences' own keys, so larger blocks cost it little.
        self.block_rows = 16 if runner.uses_cpu_kernels else 8
        self._cache, self._max_tokens, self._device = cache, max_tokens, runner.device
        self._memory: dict[int, Tensor] = {}
        self.layers: dict[int, Tensor] = {}
        """For each layer: [block, head, column, key and value concatenated]."""
        self.visible = torch.empty(0)
        """[row, column]: the attention mask. Block b has `block_rows` rows from b * block_rows."""
        self.positions = torch.empty(0)
        """[block, column]"""
        self.builds = 0
        self.clear()

    def clear(self) -> None:
        self.rows: dict[Sequence, int] = {}
        self.width = self.peak = 0
        """`peak` is the most sequences at once in this layout."""
        self._blocks: list[_Block] = []
        self._is_full = False

    def allocate(self, seqs: list[Sequence]) -> list[Sequence]:
        """Returns the sequences that have a row and room for a token. The oldest always does."""
        for seq in self.rows.keys() - set(seqs):
            block, row = divmod(self.rows.pop(seq), self.block_rows)
            self._blocks[block].rows[row], self._is_full = None, False
        new = [] if self._is_full else [seq for seq in seqs if seq not in self.rows]
        placed = [self._place(seq, self.width) for seq in _sorted(new)]
        self.peak = max(self.peak, len(self.rows))
        if (
            len(self._blocks) > len(self.positions)
            or any(len(each.columns) + each.occupied() > self.width for each in self._blocks)
            or 2 * len(self.rows) < self.peak
        ):
            self._build(seqs)
        elif placed:
            self._fill(placed)
        return [seq for seq in seqs if seq in self.rows]

    def column(self, block: int, slot: int) -> int:
        columns = self._blocks[block].columns
        return columns.setdefault(slot, len(columns))

    def longest(self) -> int:
        return max(len(block.columns) for block in self._blocks if block.occupied())

    def _place(self, seq: Sequence, width: int) -> tuple[Sequence, int]:
        """Returns the sequence, and how many of its tokens its block already held."""
        path, best, shared = seq.slots, None, -1
        for index, block in enumerate(self._blocks):
            if None in block.rows and (common := block.shared(path)) > shared:
                own = len(path) - common
                fits = len(block.columns) + own + self.block_rows <= width
                if fits and own <= max(_MAX_OWN_TOKENS, common):
                    best, shared = index, common
        if best is None:
            empty = (index for index, block in enumerate(self._blocks) if not block.occupied())
            best = next(empty, len(self._blocks))
            self._blocks[best : best + 1], shared = [_Block([None] * self.block_rows)], 0
        block = self._blocks[best]
        start = len(block.columns)
        block.columns.update(zip(path[shared:], range(start, start + len(path)), strict=False))
        block.rows[row := block.rows.index(None)] = seq
        self.rows[seq] = best * self.block_rows + row
        return seq, shared

    def _build(self, seqs: list[Sequence]) -> None:
        """Lays out all blocks afresh, with an eighth to spare so that this stays rare."""
        running = list(seqs)
        while True:
            placed, count, width = self._lay_out(running)
            if count * width <= self._max_tokens or len(running) == 1:
                break
            running = running[: len(running) * 3 // 4]
        self.width, self.peak, self._is_full = width, len(running), len(running) < len(seqs)
        self.builds += 1
        self.layers.clear()
        for layer, pool in self._cache.layers.items():
            _, heads, depth = pool.shape
            size = count * heads * width * depth
            if len(self._memory.get(layer, ())) < size:
                self._memory.pop(layer, None)
                # Zeros, since what is masked must still be finite.
                self._memory[layer] = pool.new_zeros(size)
            self.layers[layer] = self._memory[layer][:size].view(count, heads, width, depth)
        self.positions = torch.zeros(count, width, dtype=torch.long, device=self._device)
        self.visible = self.positions.new_zeros(count * self.block_rows, width, dtype=torch.bool)
        self._fill(placed)

    def _lay_out(self, seqs: list[Sequence]) -> tuple[list[tuple[Sequence, int]], int, int]:
        """Returns what `_place` does for each, and the number and width of the blocks.

        All blocks have one width. If that is mostly padding, narrower limits are tried.
        """

        def within(limit: int) -> tuple[list[tuple[Sequence, int]], int, int]:
            self.clear()
            placed = [self._place(seq, limit) for seq in ordered]
            widest = max(len(b.columns) + b.occupied() * _SPARE_TOKENS for b in self._blocks)
            return placed, len(self._blocks) * 9 // 8, -(-widest * 9 // 8 // 32) * 32

        ordered, longest = _sorted(seqs), max(len(seq.slots) for seq in seqs)
        limit = 2 * longest + self.block_rows * _MAX_OWN_TOKENS
        _, count, width = found = within(limit)
        used = sum(len(b.columns) + b.occupied() * _SPARE_TOKENS for b in self._blocks)
        if count * width <= 2 * used:
            return found
        sizes = {limit: count * width}
        while limit > longest:
            _, count, width = within(limit := max(longest, limit // 2))
            sizes[limit] = count * width
        return within(min(sizes, key=sizes.__getitem__))

    def _fill(self, placed: list[tuple[Sequence, int]]) -> None:
        visible, copies = np.zeros((len(placed), self.width), bool), []
        for index, (seq, shared) in enumerate(placed):
            block, path = self.rows[seq] // self.block_rows, seq.slots
            columns = np.fromiter(map(self._blocks[block].columns.__getitem__, path), np.int64)
            visible[index, columns] = True
            table = [np.full(len(path), block), columns, path, np.arange(len(path))]
            copies.append(np.stack(table)[:, shared:])
        rows = [self.rows[seq] for seq, _ in placed]
        self.visible[rows] = torch.from_numpy(visible).to(self._device)
        table = torch.from_numpy(np.concatenate(copies, 1)).to(self._device)
        for blocks, columns, slots, positions in table.split(_COPIED_AT_ONCE, 1):
            self.positions[blocks, columns] = positions
            for layer, pool in self._cache.layers.items():
                self.layers[layer].transpose(1, 2)[blocks, columns] = pool.index_select(0, slots)


def _sorted(seqs: list[Sequence]) -> list[Sequence]:
    """Neighbours in this order share the most."""
    return sorted(seqs, key=lambda seq: seq.tokens)
