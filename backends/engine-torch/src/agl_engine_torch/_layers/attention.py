"""Attention over a prefix tree, for prefill and training, and its hook into transformers."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from agl_engine_torch._layers import cpu
from agl_engine_torch._layers.attention_backends import AttentionParams, BlockInputs, backend_for
from agl_engine_torch._layers.tree_layout import MaskBlock, TreeLayout

NAME = "agl_tree"

Attend = Callable[[int, Tensor, Tensor, Tensor, AttentionParams], Tensor]
"""Takes a layer's number, and its queries, keys and values as [token, head, width]."""
JoinKV = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]
"""Takes a layer's number and new keys and values. Returns them after those of earlier passes."""


class UnsupportedError(Exception):
    """The architecture needs something that a faster path cannot give."""


def tree_attention(
    layout: TreeLayout,
    join_kv: JoinKV | None = None,
    *,
    use_cpu: bool = False,
    bidirectional: Sequence[range] = (),
) -> Attend:
    """Causal along each branch. Within a `bidirectional` span, tokens see later ones too."""

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, params: AttentionParams) -> Any:
        if join_kv:
            k, v = join_kv(layer, k, v)
        dtype = q.dtype
        if q.is_cpu:  # the CPU's backward kernel is several times slower in bfloat16
            q, k, v = q.float(), k.float(), v.float()
        output: Any = None
        if use_cpu and params.is_standard:
            output = cpu.tree_attention(q, k, v, params.scale, params.window, layout.table)
        if output is None:
            with torch.autocast(q.device.type, enabled=False):
                output = _TreeAttention.apply(q, k, v, params.sinks, layout, params)
        if bidirectional:
            rows = torch.tensor([row for run in bidirectional for row in run], device=q.device)
            own = [_attend_both_ways(q, k, v, layout, params, run) for run in bidirectional]
            output = output.index_copy(0, rows, torch.cat(own).to(output.dtype))
        return output.to(dtype)

    return attend


def _attend_both_ways(
    q: Tensor, k: Tensor, v: Tensor, layout: TreeLayout, params: AttentionParams, run: range
) -> Tensor:
    """Every query in `run` sees the keys that the last one sees, within its own window."""
    first, end, positions = layout.table
    keys = ((first <= run[-1]) & (run[-1] < end)).nonzero()[:, 0]
    own, visible = slice(run.start, run.stop), None
    if params.window:
        visible = positions[layout.cached :][own, None] - positions[keys] < params.window
    tensors = (each.transpose(0, 1) for each in (q[own], k[keys], v[keys]))
    with torch.autocast(q.device.type, enabled=False):
        return torch.nn.functional.scaled_dot_product_attention(
            *tensors, attn_mask=visible, scale=params.scale, enable_gqa=True
        ).transpose(0, 1)


class _TreeAttention(torch.autograd.Function):
    """Merges the blocks' outputs by their log-sum-exp. A sink is a block whose values are zero."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        q, k, v, sinks, layout, params = arguments
        blocks = _blocks(q, k, v, layout, params)
        if sinks is None and len(layout.blocks(params.window)) == 1:
            ((_, inputs),) = blocks
            output, lse = backend_for(inputs).forward(inputs)
        else:
            output = q.new_zeros(*q.shape[:2], v.shape[-1], dtype=torch.float32)
            lse = output.new_full(q.shape[:2], -torch.inf)
            if sinks is not None:
                lse[:] = sinks
            for block, inputs in blocks:
                own, own_lse = backend_for(inputs).forward(inputs)
                joined = lse[block.queries]
                torch.logaddexp(joined, own_lse, out=joined)
                output[block.queries].lerp_(own.float(), (own_lse - joined).exp_()[..., None])
            output = output.to(q.dtype)
        ctx.save_for_backward(q, k, v, output, lse)
        ctx.layout, ctx.params = layout, params
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        *qkv, output, lse = ctx.saved_tensors
        (q, k, v), gradient = qkv, gradients[0].contiguous()
        totals = [each.new_zeros(each.shape, dtype=torch.float32) for each in qkv]
        for block, inputs in _blocks(q, k, v, ctx.layout, ctx.params):
            rows = block.queries
            found = backend_for(inputs).backward(inputs, gradient[rows], output[rows], lse[rows])
            for total, at, each in zip(totals, (rows, block.keys, block.keys), found, strict=True):
                total[at].add_(each)
        grad_sinks = None
        if ctx.needs_input_grad[3]:
            delta = (gradient.float() * output).sum(-1)
            grad_sinks = -((ctx.params.sinks - lse).exp() * delta).sum(0)
        return *(total.to(q.dtype) for total in totals), grad_sinks, None, None


def _blocks(
    q: Tensor, k: Tensor, v: Tensor, layout: TreeLayout, params: AttentionParams
) -> Iterator[tuple[MaskBlock, BlockInputs]]:
    for block in layout.blocks(params.window):
        masked = layout.masked(block, params.window) if block.kind == "masked" else None
        tensors = q[block.queries], k[block.keys], v[block.keys]
        yield block, BlockInputs(*tensors, params, block.kind == "causal", masked)


def _hook(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Tensor | None,
    *,
    agl_attend: Attend | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    if agl_attend is None or attention_mask is not None:
        raise UnsupportedError("it builds its own attention mask")
    if position_bias is not None:
        raise UnsupportedError("its attention takes `position_bias`")
    params = AttentionParams(scaling or q.shape[-1] ** -0.5, sliding_window, softcap, s_aux)
    # Under autocast, rotary positions leave queries and keys in float32, and values not.
    q, k, v = (t[0].transpose(0, 1).to(v.dtype).contiguous() for t in (q, k, v))
    return agl_attend(module.layer_idx, q, k, v, params)[None], None


AttentionInterface.register(NAME, _hook)
