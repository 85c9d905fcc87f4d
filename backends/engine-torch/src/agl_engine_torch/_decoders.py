"""Next-token logits for growing sequences: from one shared prefix cache, or a cache for each."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from agl_engine_torch._attention import lay_out
from agl_engine_torch._network import Network

_TOKENS_PER_PASS = 512
_DECODE_BLOCK = 8
_PREFILL_BLOCK = 64


@dataclass(eq=False)
class Cursor:
    """A sequence, and how far the decoder has read it."""

    tokens: list[int]
    slots: list[int] = field(default_factory=list)
    cache: Any = None

    @property
    def unread(self) -> int:
        return len(self.tokens) - len(self.slots)


# Logits, and the row of each cursor that is ready for a token. Equal sequences share a row.
Step = tuple[torch.Tensor, dict[Cursor, int]]


class TreeDecoder:
    """Keeps each distinct token's keys and values once, for as long as there is room."""

    def __init__(self, network: Network, policy: str | None, capacity: int) -> None:
        self._network = network
        self._policy = policy
        self._usual_capacity = capacity
        self.tokens_computed = 0
        self.clear()

    def clear(self) -> None:
        self._capacity = self._usual_capacity
        self._children: dict[tuple[int, int], int] = {}
        self._free = list(reversed(range(self._capacity)))
        self._layers: dict[int, list[torch.Tensor]] = {}

    def step(self, cursors: Sequence[Cursor]) -> Step:
        """Read on, oldest first. A cursor with no room waits, or starts again later."""
        self._network.use(self._policy)
        for cursor in cursors:
            self._skip_cached(cursor)
        self._make_room(cursors)
        tokens, positions, written, runs = [], [], [], []
        query_of: dict[int, int] = {}
        ready: dict[Cursor, int] = {}
        for cursor in self._admit(cursors):
            first = None
            while (position := len(cursor.slots)) < len(cursor.tokens):
                edge = (cursor.slots[-1] if position else -1, cursor.tokens[position])
                slot = self._children.get(edge)
                # A cached last token is run again, for its logits.
                if slot is None or (position == len(cursor.tokens) - 1 and slot not in query_of):
                    if len(tokens) >= _TOKENS_PER_PASS + len(cursors):
                        break
                    if slot is None:
                        slot = self._children[edge] = self._free.pop()
                    first = position if first is None else first
                    query_of[slot] = len(tokens)
                    tokens.append(edge[1])
                    positions.append(position)
                    written.append(slot)
                cursor.slots.append(slot)
            else:
                ready[cursor] = query_of[cursor.slots[-1]]
            if first is not None:
                runs.append((cursor.slots, len(cursor.slots) - first))
        rows = {query: row for row, query in enumerate(sorted(set(ready.values())))}
        slots = self._network.tensor(written)
        block = _DECODE_BLOCK if len(tokens) <= 2 * len(runs) else _PREFILL_BLOCK
        tree = lay_out(runs, block, self._network.device, lambda *new: self._remember(slots, *new))
        logits = self._network.tree_logits(tokens, positions, tree, list(rows) or [0])
        self.tokens_computed += len(tokens)
        return logits, {cursor: rows[query] for cursor, query in ready.items()}

    def _skip_cached(self, cursor: Cursor) -> None:
        """Before room is made, or a long history would be evicted to make room for itself."""
        slot = cursor.slots[-1] if cursor.slots else -1
        for token in cursor.tokens[len(cursor.slots) : -1]:
            if (slot := self._children.get((slot, token))) is None:
                return
            cursor.slots.append(slot)

    def _admit(self, cursors: Sequence[Cursor]) -> list[Cursor]:
        room, admitted = len(self._free), []
        for cursor in cursors:
            if (room := room - cursor.unread) < 0:
                break
            admitted.append(cursor)
        # Neighbours in this order share the most, and so share their block's keys.
        return sorted(admitted, key=lambda cursor: cursor.tokens)

    def _make_room(self, cursors: Sequence[Cursor]) -> None:
        if sum(cursor.unread for cursor in cursors) <= len(self._free):
            return
        oldest = cursors[0]
        if len(oldest.tokens) > self._capacity:
            self._capacity = len(oldest.tokens) * 5 // 4
        kept: set[int] = set()
        for cursor in cursors:
            if len(kept) + len(set(cursor.slots) - kept) + oldest.unread <= self._capacity:
                kept.update(cursor.slots)
            else:
                cursor.slots = []
        self._children = {edge: slot for edge, slot in self._children.items() if slot in kept}
        self._free = [slot for slot in reversed(range(self._capacity)) if slot not in kept]

    def _remember(
        self, slots: torch.Tensor, layer: int, keys: torch.Tensor, values: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        pools = self._layers.setdefault(layer, [keys[:0], values[:0]])
        for index, new in enumerate((keys, values)):
            if len(old := pools[index]) < self._capacity:
                pools[index] = new.new_empty(self._capacity, *new.shape[1:])
                pools[index][: len(old)] = old
            pools[index].index_copy_(0, slots, new)
        return pools[0], pools[1]


class RowDecoder:
    """Uses the model's own cache, one sequence at a time."""

    _CACHE_NAMES = ("cache", "past_key_values", "cache_params")
    _MAX_ROWS = 16

    def __init__(self, network: Network, policy: str | None) -> None:
        self._network = network
        self._policy = policy
        parameters = inspect.signature(network.plain.forward).parameters
        self._cache_name = next((name for name in self._CACHE_NAMES if name in parameters), None)
        self.tokens_computed = 0

    def clear(self) -> None:
        """Each cache ends with its cursor."""

    def step(self, cursors: Sequence[Cursor]) -> Step:
        self._network.use(self._policy)
        cursors, rows = cursors[: self._MAX_ROWS], []
        for cursor in cursors:
            cached = {} if cursor.cache is None else {self._cache_name or "": cursor.cache}
            tokens = cursor.tokens[-1:] if cached else cursor.tokens
            output = self._network(tokens, use_cache=True, **cached)
            cursor.cache = getattr(output, self._cache_name or "", None)
            self.tokens_computed += len(tokens)
            rows.append(output.logits[0, -1].float())
        return torch.stack(rows), {cursor: row for row, cursor in enumerate(cursors)}
