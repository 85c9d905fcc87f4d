"""The prefix cache: a slot for each distinct token, with its keys and values in every layer."""

import numpy as np
import torch
from torch import Tensor

from agl_engine_torch._sampler.sequence import Sequence


class PrefixCache:
    def __init__(self) -> None:
        self.size = 0
        self.layers: dict[int, Tensor] = {}
        """For each layer: [slot, head, key and value concatenated]."""
        self._children: dict[tuple[int, int], int] = {}
        self._free: list[int] = []

    @property
    def used(self) -> int:
        return len(self._children)

    def skip_cached(self, seq: Sequence) -> None:
        """Takes the slots of its cached prefix. The last token always runs, for its logits."""
        slots, tokens = seq.slots, seq.tokens
        for position in range(len(slots), len(tokens) - 1):
            slot = self._children.get((slots[-1] if slots else -1, tokens[position]))
            if slot is None:
                return
            slots.append(slot)

    def next_slot(self, seq: Sequence) -> int | None:
        return self._children.get(_edge(seq))

    def claim(self, seq: Sequence) -> int:
        """Advances the sequence by one token, and allocates that token a slot if it has none."""
        if (slot := self._children.get(edge := _edge(seq))) is None:
            slot = self._children[edge] = self._free.pop()
        seq.slots.append(slot)
        return slot

    def keep(self, kept: np.ndarray, size: int) -> None:
        """Frees all other slots, and grows to `size`."""
        flags = kept.tolist()
        self._children = {edge: slot for edge, slot in self._children.items() if flags[slot]}
        size = max(size, self.size)
        self._free = [*range(size - 1, self.size - 1, -1), *np.flatnonzero(~kept)[::-1].tolist()]
        if size > self.size:
            for layer, old in self.layers.items():
                self.layers[layer] = old.new_empty(size, *old.shape[1:])
                self.layers[layer][: len(old)] = old
        self.size = size

    def write(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Returns the keys and values concatenated, as they are stored."""
        pairs = torch.cat([key, value], -1)
        if layer not in self.layers:
            self.layers[layer] = pairs.new_empty(self.size, *pairs.shape[1:])
        self.layers[layer].index_put_((slots,), pairs)
        return pairs


def _edge(seq: Sequence) -> tuple[int, int]:
    return seq.slots[-1] if seq.slots else -1, seq.tokens[len(seq.slots)]
