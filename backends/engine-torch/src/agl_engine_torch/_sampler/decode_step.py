"""One decoding step. Its only input is one tensor of integers, so a CUDA graph can replay it."""

from typing import NamedTuple

import torch
from torch import Tensor

from agl_engine_torch._layers import cpu
from agl_engine_torch._layers.attention_backends import MASKED, AttentionParams
from agl_engine_torch._model.runner import ModelRunner
from agl_engine_torch._sampler.block_manager import BlockManager
from agl_engine_torch._sampler.prefix_cache import PrefixCache
from agl_engine_torch._sampler.sequence import Sequence


class Shape(NamedTuple):
    queries: int
    seqs: int
    blocks: int
    block_queries: int
    columns: int


def plan(
    seqs: list[Sequence], cache: PrefixCache, blocks: BlockManager, *, padded: bool
) -> tuple[Shape, list[int], dict[Sequence, int]]:
    """Advances each sequence a token. Returns the inputs, and each sequence's row of logits.

    The inputs are three tables, flattened: the distinct queries, each sequence's write into its
    block, and each block's queries. `padded` repeats their last entries up to the most that the
    blocks have held, so that one shape lasts until they are laid out afresh.
    """
    query_of_slot: dict[int, int] = {}
    query_of, queries, writes = {}, [], []
    grid: list[list[tuple[int, int]]] = [[] for _ in range(len(blocks.positions))]
    for seq in seqs:
        slot, row = cache.claim(seq), blocks.rows[seq]
        block = row // blocks.block_rows
        if slot not in query_of_slot:
            query_of_slot[slot] = len(queries)
            position = len(seq.slots) - 1
            queries.append((seq.tokens[-1], position, slot, block, len(grid[block])))
            grid[block].append((query_of_slot[slot], row))
        query_of[seq] = query_of_slot[slot]
        writes.append((query_of[seq], block, row, blocks.column(block, slot)))
    spanned = 1 + max(block for _, _, _, block, _ in queries)
    shape = Shape(len(queries), len(writes), spanned, max(map(len, grid)), blocks.longest())
    if padded:
        count = _bucket(blocks.peak)
        shape = Shape(count, count, len(grid), min(count, blocks.block_rows), blocks.width)
    cells = [each for own in grid[: shape.blocks] for each in _padded(own, shape.block_queries)]
    tables = (_padded(queries, shape.queries), _padded(writes, shape.seqs), cells)
    return shape, [number for table in tables for entry in table for number in entry], query_of


def run(
    runner: ModelRunner, cache: PrefixCache, blocks: BlockManager, shape: Shape, inputs: Tensor
) -> Tensor:
    sizes = [5 * shape.queries, 4 * shape.seqs, 2 * shape.blocks * shape.block_queries]
    queries, writes, cells = inputs.split(sizes)
    tokens, positions, slots, query_blocks, ranks = queries.view(-1, 5).T.contiguous()
    sources, write_blocks, rows, columns = writes.view(-1, 4).T.contiguous()
    cell_queries, cell_rows = cells.view(shape.blocks, -1, 2).unbind(-1)
    blocks.positions[write_blocks, columns] = positions[sources]
    blocks.visible[rows, columns] = blocks.visible.new_ones(())
    mask = blocks.visible.data_ptr(), blocks.positions.data_ptr(), blocks.width
    step = cpu.Step(inputs.data_ptr(), *shape, *mask)
    if runner.fused and runner.uses_cpu_kernels and runner.dtype == torch.float32:
        caches = (each.layers[n] for n in range(len(cache.layers)) for each in (cache, blocks))
        if (states := runner.fused.decode_on_cpu(tokens, positions, step, caches)) is not None:
            runner.forward_passes += 1
            return runner.logits(states)
    prepared: dict[tuple[int, int, int | None], tuple[Tensor, Tensor, Tensor]] = {}

    def prepare(heads: int, key_heads: int, window: int | None) -> tuple[Tensor, Tensor, Tensor]:
        """Heads that share a key become more query rows, so that no key is copied for them."""
        group, visible = heads // key_heads, blocks.visible[:, : shape.columns][cell_rows]
        if window:
            keys_at = blocks.positions[: shape.blocks, None, : shape.columns]
            visible = visible & (positions[cell_queries][..., None] - keys_at < window)
        bias = torch.where(visible, 0.0, MASKED).to(runner.dtype)
        head = torch.arange(heads, device=inputs.device).view(key_heads, 1, group)
        into = cell_queries[:, None, :, None] * heads + head
        cell = query_blocks * shape.block_queries + ranks
        back = (cell[:, None, None] * group + head[0]) * key_heads + head[:, :, 0] // group
        return bias.repeat_interleave(group, 1)[:, None], into.flatten(), back.flatten()

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, params: AttentionParams) -> Tensor:
        if runner.uses_cpu_kernels and params.is_standard:
            others = params.scale, params.window, step, cache.layers[layer], blocks.layers[layer]
            if (output := cpu.decode_attention(q, k, v, *others)) is not None:
                return output
        (count, heads, depth), key_heads = q.shape, k.shape[1]
        if (kind := (heads, key_heads, params.window)) not in prepared:
            prepared[kind] = prepare(*kind)
        bias, into, back = prepared[kind]
        pairs, stored = cache.write(layer, slots, k, v), blocks.layers[layer]
        stored.transpose(1, 2).index_put_((write_blocks, columns), pairs.index_select(0, sources))
        stored = stored[: shape.blocks, :, : shape.columns]
        q = q.reshape(-1, depth).index_select(0, into).view(shape.blocks, key_heads, -1, depth)
        keys, values = stored.split_with_sizes([depth, v.shape[-1]], -1)
        output = _attend(q, keys, values, bias, params)
        return output.transpose(1, 2).flatten(0, 2).index_select(0, back).view(count, heads, -1)

    return runner.logits(runner.hidden_states(tokens, positions, attend))


def _attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, params: AttentionParams) -> Tensor:
    if params.is_standard:
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(q, k, v, bias, scale=params.scale)
    with torch.autocast(q.device.type, enabled=False):  # bfloat16 would round large scores
        scores = q.float() @ k.float().mT * params.scale
    if params.softcap:
        scores = torch.tanh(scores / params.softcap) * params.softcap
    scores = scores + bias
    total = scores.logsumexp(-1, keepdim=True)
    if params.sinks is not None:
        sinks = params.sinks.view(k.shape[1], -1)
        total = total.logaddexp(sinks.repeat(1, q.shape[2] // sinks.shape[1])[..., None])
    return (scores - total).exp().to(v.dtype) @ v


def _bucket(number: int) -> int:
    """Rounds up by at most a half: 8, 12, 16, 24 and so on."""
    step = 1 << max(0, number.bit_length() - 2)
    return -(-number // step) * step


def _padded(rows: list[tuple[int, ...]], length: int) -> list[tuple[int, ...]]:
    return [*rows, *[rows[-1] if rows else (0, 0)] * (length - len(rows))]
