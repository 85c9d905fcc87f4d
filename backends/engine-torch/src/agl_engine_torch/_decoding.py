"""One decoding step on the device. All that changes from step to step is one tensor of numbers."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from agl_engine_torch._blocks import Blocks
from agl_engine_torch._cursor import Cursor
from agl_engine_torch._kernels import HIDDEN, Style
from agl_engine_torch._native import kernels
from agl_engine_torch._network import Network
from agl_engine_torch._prefixes import Prefixes


class Shape(NamedTuple):
    queries: int
    cursors: int
    blocks: int
    block_queries: int
    columns: int


def plan(
    cursors: Sequence[Cursor], prefixes: Prefixes, blocks: Blocks, *, rounded: bool
) -> tuple[Shape, list[int], dict[Cursor, int]]:
    """Moves each cursor over its last token. Returns the step's numbers, and each cursor's row.

    `rounded` pads with repeats, which write the same values again, so that shapes recur.
    """
    row_of_slot: dict[int, int] = {}
    rows, queries, writes = {}, [], []
    grid: list[list[tuple[int, int]]] = [[] for _ in range(len(blocks.positions))]
    for cursor in cursors:
        slot, seat = prefixes.claim(cursor), blocks.seats[cursor]
        block = seat // blocks.block_rows
        if slot not in row_of_slot:
            row_of_slot[slot] = len(queries)
            position = len(cursor.slots) - 1
            queries.append((cursor.tokens[-1], position, slot, block, len(grid[block])))
            grid[block].append((row_of_slot[slot], seat))
        rows[cursor] = row_of_slot[slot]
        writes.append((rows[cursor], block, seat, blocks.column(block, slot)))
    spanned = 1 + max(block for _, _, _, block, _ in queries)
    shape = Shape(len(queries), len(writes), spanned, max(map(len, grid)), blocks.longest())
    if rounded:
        count, most = _round(len(writes)), _round(shape.block_queries)
        shape = Shape(count, count, len(grid), most, min(blocks.width, _round(shape.columns)))
    cells = [each for own in grid[: shape.blocks] for each in _padded(own, shape.block_queries)]
    tables = (_padded(queries, shape.queries), _padded(writes, shape.cursors), cells)
    return shape, [number for table in tables for row in table for number in row], rows


def run(
    network: Network, prefixes: Prefixes, blocks: Blocks, shape: Shape, numbers: Tensor
) -> Tensor:
    sizes = [5 * shape.queries, 4 * shape.cursors, 2 * shape.blocks * shape.block_queries]
    queries, writes, cells = numbers.split(sizes)
    tokens, positions, slots, query_blocks, ranks = queries.view(-1, 5).T.contiguous()
    sources, write_blocks, seats, columns = writes.view(-1, 4).T.contiguous()
    cell_queries, cell_seats = cells.view(shape.blocks, -1, 2).unbind(-1)
    blocks.positions[write_blocks, columns] = positions[sources]
    blocks.visible[seats, columns] = blocks.visible.new_ones(())
    step = (
        numbers.data_ptr(),
        *shape,
        blocks.visible.data_ptr(),
        blocks.positions.data_ptr(),
        blocks.width,
    )
    prepared: dict[tuple[int, int, int | None], tuple[Tensor, Tensor, Tensor]] = {}

    def prepare(heads: int, key_heads: int, window: int | None) -> tuple[Tensor, Tensor, Tensor]:
        """Heads that share a key become more query rows, so that no key is copied for them."""
        group, visible = heads // key_heads, blocks.visible[:, : shape.columns][cell_seats]
        if window:
            keys_at = blocks.positions[: shape.blocks, None, : shape.columns]
            visible = visible & (positions[cell_queries][..., None] - keys_at < window)
        bias = torch.where(visible, 0.0, HIDDEN).to(network.dtype)
        head = torch.arange(heads, device=numbers.device).view(key_heads, 1, group)
        into = cell_queries[:, None, :, None] * heads + head
        cell = query_blocks * shape.block_queries + ranks
        back = (cell[:, None, None] * group + head[0]) * key_heads + head[:, :, 0] // group
        return bias.repeat_interleave(group, 1)[:, None], into.flatten(), back.flatten()

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, style: Style) -> Tensor:
        if network.native and kernels.takes_attention(query, value, style):
            stores = prefixes.layers[layer], blocks.layers[layer]
            return kernels.decode(step, query, key, value, style, *stores)
        (count, heads, depth), key_heads = query.shape, key.shape[1]
        if (kind := (heads, key_heads, style.window)) not in prepared:
            prepared[kind] = prepare(*kind)
        bias, into, back = prepared[kind]
        pairs, stored = prefixes.write(layer, slots, key, value), blocks.layers[layer]
        stored.transpose(1, 2).index_put_((write_blocks, columns), pairs.index_select(0, sources))
        stored = stored[: shape.blocks, :, : shape.columns]
        query = (
            query.reshape(-1, depth).index_select(0, into).view(shape.blocks, key_heads, -1, depth)
        )
        keys, values = stored.split_with_sizes([depth, value.shape[-1]], -1)
        output = _attend(query, keys, values, bias, style)
        return output.transpose(1, 2).flatten(0, 2).index_select(0, back).view(count, heads, -1)

    return network.logits(network.states(tokens, positions, attend))


def _attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, style: Style) -> Tensor:
    if not style.softcap and style.sinks is None:
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(query, key, value, bias, scale=style.scale)
    scores = (query @ key.mT).float() * style.scale
    if style.softcap:
        scores = torch.tanh(scores / style.softcap) * style.softcap
    scores = scores + bias
    total = scores.logsumexp(-1, keepdim=True)
    if style.sinks is not None:
        sinks = style.sinks.view(key.shape[1], -1)
        total = total.logaddexp(sinks.repeat(1, query.shape[2] // sinks.shape[1])[..., None])
    return (scores - total).exp().to(value.dtype) @ value


def _round(number: int) -> int:
    """Up, by at most a quarter."""
    step = 1 << max(0, number.bit_length() - 3)
    return -(-number // step) * step


def _padded(rows: Sequence[tuple[int, ...]], length: int) -> list[tuple[int, ...]]:
    return [*rows, *[rows[-1] if rows else (0, 0)] * (length - len(rows))]
