"""Next-token logits for growing sequences, from one shared prefix cache."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from agl_engine_torch import _decoding
from agl_engine_torch._blocks import Blocks
from agl_engine_torch._budgets import Budgets
from agl_engine_torch._cursor import Cursor, Step
from agl_engine_torch._graphs import Graphs
from agl_engine_torch._image_tokens import continues_image
from agl_engine_torch._layout import Layout
from agl_engine_torch._network import Network
from agl_engine_torch._prefixes import Prefixes

_FIRST_SLOTS = 4096


class TreeDecoder:
    """A pass either reads prompts, or gives one token to every row."""

    def __init__(
        self, network: Network, policy: str | None, budgets: Budgets, graphs: Graphs
    ) -> None:
        self._network, self._policy, self._budgets, self.graphs = network, policy, budgets, graphs
        self.tokens_computed = 0
        self.clear()

    def clear(self) -> None:
        self._capacity = 0
        self._prefixes = Prefixes()
        self._blocks = Blocks(self._prefixes, 0, self._network)
        self.graphs.forget()
        self._known: set[Cursor] = set()
        self._crowd: set[Cursor] = set()
        """Those that there were when room was last made."""
        self._most_cursors = 0
        self._ended: list[list[int]] = []
        """The paths of the latest replies, which their agents may go on from."""

    @property
    def tokens_held(self) -> int:
        return self._prefixes.size

    def step(self, cursors: Sequence[Cursor]) -> Step:
        """Read on, oldest first. A cursor with no room waits, or starts again later."""
        self._network.use(self._policy)
        if not self._capacity:
            self._capacity, working = self._budgets.cache_tokens()
            self._blocks = Blocks(self._prefixes, working, self._network)
        cursors = cursors[: self._budgets.rows]
        self._most_cursors = max(self._most_cursors, len(cursors))
        known, self._known = self._known, set(cursors)
        self._ended += [cursor.slots for cursor in known - self._known]
        del self._ended[: -self._most_cursors]
        # Before room is made, or a long history would be evicted to make room for itself.
        for cursor in cursors:
            self._prefixes.skip_cached(cursor)
        admitted = self._admit(cursors)
        if reading := [cursor for cursor in admitted if cursor.unread > 1 or not cursor.slots]:
            return self._read(reading)
        return self._decode(admitted)

    def _decode(self, cursors: list[Cursor]) -> Step:
        network, prefixes, blocks = self._network, self._prefixes, self._blocks
        builds, seated = blocks.builds, blocks.seat(cursors)
        if blocks.builds != builds:
            self.graphs.forget()
        shape, numbers, rows = _decoding.plan(seated, prefixes, blocks, rounded=self.graphs.enabled)
        step = functools.partial(_decoding.run, network, prefixes, blocks, shape)
        self.tokens_computed += max(rows.values()) + 1
        return Step(self.graphs.run(shape, step, network.tensor(numbers)), rows, rows)

    def _read(self, cursors: list[Cursor]) -> Step:
        network, prefixes = self._network, self._prefixes
        query_of: dict[int, int] = {}
        tokens, positions, runs, served = [], [], [], set()
        most = self._budgets.prompt_tokens + len(cursors)
        for cursor in sorted(cursors, key=lambda cursor: cursor.tokens):
            before, read = len(tokens), len(cursor.slots)
            while cursor.unread and (
                len(tokens) < most or prefixes.next_slot(cursor) in query_of or self._amid(cursor)
            ):
                if (slot := prefixes.claim(cursor)) not in query_of:
                    query_of[slot] = len(tokens)
                    positions.append(len(cursor.slots) - 1)
                    tokens.append(cursor.tokens[positions[-1]])
            if len(cursor.slots) > read:
                served.add(cursor)
            if len(tokens) > before:
                runs.append((np.array(cursor.slots), len(tokens) - before))
        places = np.full(prefixes.size, -1)
        places[list(query_of)] = 0
        earlier = []
        for path, _ in runs:  # in this order, the keys of one stretch lie together
            earlier.append(path[places[path] < 0])
            places[earlier[-1]] = 0
        cached = np.concatenate(earlier)
        order = np.append(cached, list(query_of))
        places[order] = np.arange(len(order))
        layout = Layout([(places[path], new) for path, new in runs], len(cached), network.device)
        old, new = network.tensor(order).split([len(cached), len(tokens)])

        def remember(layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            pairs = prefixes.write(layer, new, key, value)
            if not len(old):
                return key, value
            pairs = torch.cat([prefixes.layers[layer].index_select(0, old), pairs])
            return pairs[..., : key.shape[-1]], pairs[..., key.shape[-1] :]

        ready = {cursor: query_of[cursor.slots[-1]] for cursor in cursors if not cursor.unread}
        rows = {query: row for row, query in enumerate(dict.fromkeys(ready.values()))}
        attend, wanted = network.attention(layout, tokens, remember), network.tensor(list(rows))
        states = network.states(network.tensor(tokens), network.tensor(positions), attend, wanted)
        self.tokens_computed += len(tokens)
        return Step(network.logits(states), {c: rows[query] for c, query in ready.items()}, served)

    def _amid(self, cursor: Cursor) -> bool:
        """Whether it is inside an image that must be read in one pass."""
        read, whole = len(cursor.slots), self._network.shown.bidirectional > 0
        return whole and read > 0 and continues_image(*cursor.tokens[read - 1 : read + 1])

    def _admit(self, cursors: Sequence[Cursor]) -> list[Cursor]:
        prefixes, unread = self._prefixes, sum(cursor.unread for cursor in cursors)
        most = self._budgets.prompt_tokens + len(cursors) + self._network.shown.bidirectional
        one_pass = min(unread, most)
        room = self._capacity - prefixes.used
        # While the same cursors wait, making room again would free nothing.
        crowded = unread > room and (self._crowd != self._known or room < cursors[0].unread)
        if crowded or prefixes.size - prefixes.used < min(one_pass, room):
            self._make_room(cursors, unread, one_pass)
        room, admitted = self._capacity - prefixes.used, []
        for cursor in cursors:
            if (room := room - cursor.unread) < 0:
                break
            admitted.append(cursor)
        return admitted

    def _make_room(self, cursors: Sequence[Cursor], unread: int, one_pass: int) -> None:
        """The cache grows only for what is still wanted, so a long evaluation does not fill it."""
        oldest = cursors[0]
        if len(oldest.tokens) > self._capacity:
            self._capacity = len(oldest.tokens) * 5 // 4
        kept, count = np.zeros(self._prefixes.size, bool), 0

        def keeps(path: list[int], limit: int) -> bool:
            nonlocal count
            slots = np.array(path, np.int64)
            if (total := count + len(slots) - int(kept[slots].sum())) > limit:
                return False
            kept[slots], count = True, total
            return True

        for cursor in cursors:
            if not keeps(cursor.slots, self._capacity - oldest.unread):
                cursor.slots = []
        spare = self._capacity * 7 // 8 - unread
        self._ended = [path for path in reversed(self._ended) if keeps(path, spare)][::-1]
        wanted = max(_FIRST_SLOTS, (count + one_pass + self._budgets.prompt_tokens) * 3 // 2)
        self._prefixes.keep(kept, min(self._capacity, wanted))
        self._blocks.forget()
        self.graphs.forget()
        self._crowd = self._known
