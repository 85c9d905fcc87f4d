"""Attention over a prefix tree, for sampling and training alike.

Every distinct token has one slot. Queries are cut into blocks, and each block gathers only the
slots on its own paths, so that unrelated sequences cost each other nothing.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from transformers import AttentionInterface

NAME = "agl_tree"

Remember = Callable[[int, torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]


class UnsupportedError(Exception):
    """The architecture's attention needs something that a tree mask cannot give."""


@dataclass
class Tree:
    key_slots: torch.Tensor
    """[block, key]"""
    key_positions: torch.Tensor
    query_positions: torch.Tensor
    """[block, query]"""
    visible: torch.Tensor
    """[block, query, key]"""
    remember: Remember | None
    """Stores a layer's new keys and values and returns all slots. Without it, query i is slot i."""
    windows: set[int | None] = field(default_factory=set)
    _masks: dict[Any, torch.Tensor] = field(default_factory=dict)

    def mask(self, window: int | None, heads_per_key: int, dtype: torch.dtype) -> torch.Tensor:
        self.windows.add(window)
        key = (window, heads_per_key, dtype)
        if key not in self._masks:
            visible = self.visible
            if window:
                distance = self.query_positions[:, :, None] - self.key_positions[:, None, :]
                visible = visible & (distance < window)
            bias = torch.zeros_like(visible, dtype=dtype).masked_fill(
                ~visible, torch.finfo(dtype).min
            )
            self._masks[key] = bias.repeat_interleave(heads_per_key, dim=1)[:, None]
        return self._masks[key]


def lay_out(
    runs: Sequence[tuple[Sequence[int], int]],
    block: int,
    device: torch.device,
    remember: Remember | None = None,
) -> Tree:
    """Each run is (the slots of a path from the root, how many at its end are queries)."""
    block = min(block, sum(count for _, count in runs))
    blocks: list[list[tuple[np.ndarray, int]]] = [[]]
    room = block
    for slots, count in runs:
        path = np.asarray(slots)
        while count:
            if not room:
                blocks.append([])
                room = block
            taken = min(count, room)
            count, room = count - taken, room - taken
            blocks[-1].append((path[: len(path) - count], taken))
    keys = [np.unique(np.concatenate([path for path, _ in pieces])) for pieces in blocks]
    shape = (len(blocks), max(map(len, keys)))
    key_slots, key_positions = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
    query_positions = np.zeros((len(blocks), block), np.int64)
    visible = np.zeros((len(blocks), block, shape[1]), bool)
    for index, (pieces, slots) in enumerate(zip(blocks, keys, strict=True)):
        key_slots[index] = slots[0]  # padding is masked, but must still hold finite numbers
        key_slots[index, : len(slots)] = slots
        row = 0
        for path, count in pieces:
            columns, positions = np.searchsorted(slots, path), np.arange(len(path))
            key_positions[index, columns] = positions
            query_positions[index, row : row + count] = positions[-count:]
            visible[index, row : row + count][:, columns] = positions <= positions[-count:, None]
            row += count
    arrays = (key_slots, key_positions, query_positions, visible)
    slots, key_at, query_at, mask = (torch.from_numpy(array).to(device) for array in arrays)
    return Tree(slots, key_at, query_at, mask, remember)


def _attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    agl_tree: Tree | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **extras: Any,
) -> tuple[torch.Tensor, None]:
    tree = agl_tree
    if tree is None or attention_mask is not None:
        raise UnsupportedError("it builds its own attention mask")
    for name in ("softcap", "s_aux", "position_bias"):
        if extras.get(name) is not None:
            raise UnsupportedError(f"its attention takes `{name}`")
    _, heads, tokens, _ = query.shape
    key_heads = key.shape[1]
    blocks, block = tree.query_positions.shape
    keys, values = key[0].transpose(0, 1), value[0].transpose(0, 1)
    if tree.remember:
        keys, values = tree.remember(module.layer_idx, keys, values)
    keys, values = (
        each.index_select(0, tree.key_slots.flatten()).unflatten(0, (blocks, -1)).transpose(1, 2)
        for each in (keys, values)
    )
    # Heads that share a key become extra query rows, so that no key is copied for them.
    queries = query[0].transpose(0, 1)
    if padding := blocks * block - tokens:
        queries = torch.nn.functional.pad(queries, (0, 0, 0, 0, 0, padding))
    queries = queries.reshape(blocks, block, key_heads, heads // key_heads, -1)
    mask = tree.mask(sliding_window, heads // key_heads, values.dtype)
    output = torch.nn.functional.scaled_dot_product_attention(
        queries.transpose(1, 2).flatten(2, 3), keys, values, attn_mask=mask, scale=scaling
    )
    output = output.unflatten(2, (block, -1)).transpose(1, 2).reshape(1, blocks * block, heads, -1)
    return output[:, :tokens], None


AttentionInterface.register(NAME, _attend)
