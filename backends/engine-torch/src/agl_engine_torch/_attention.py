"""Attention over a prefix tree, to read prompts and to train, and the hook that a model calls."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from agl_engine_torch._kernels import Rectangle, Style, kernel_for
from agl_engine_torch._layout import Layout, Part
from agl_engine_torch._native import kernels

NAME = "agl_tree"

Attend = Callable[[int, Tensor, Tensor, Tensor, Style], Tensor]
"""Takes a layer's number, and its queries, keys and values as [token, head, width]."""
Remember = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]
"""Takes a layer's new keys and values, and returns them behind those of earlier passes."""


class UnsupportedError(Exception):
    """The architecture needs something that a faster path cannot give."""


def over_tree(
    layout: Layout,
    remember: Remember | None = None,
    *,
    native: bool = False,
    together: Sequence[range] = (),
) -> Attend:
    """The queries in each of `together` see one another, the later ones too."""

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, style: Style) -> Any:
        if remember:
            key, value = remember(layer, key, value)
        dtype = query.dtype
        if query.is_cpu:  # whose backward kernel is several times slower in bfloat16
            query, key, value = query.float(), key.float(), value.float()
        if native and kernels.takes_attention(query, value, style):
            output: Any = kernels.TreeAttention.apply(query, key, value, layout, style)
        else:
            with torch.autocast(query.device.type, enabled=False):
                output = _TreeAttention.apply(query, key, value, style.sinks, layout, style)
        if together:
            rows = torch.tensor([row for run in together for row in run], device=query.device)
            own = [_both_ways(query, key, value, layout, style, run) for run in together]
            output = output.index_copy(0, rows, torch.cat(own).to(output.dtype))
        return output.to(dtype)

    return attend


def _both_ways(
    query: Tensor, key: Tensor, value: Tensor, layout: Layout, style: Style, run: range
) -> Tensor:
    """Each query of the run sees the keys that its last one does, within its own window."""
    first, end, positions = layout.table
    keys = ((first <= run[-1]) & (run[-1] < end)).nonzero()[:, 0]
    own, visible = slice(run.start, run.stop), None
    if style.window:
        visible = positions[layout.earlier :][own, None] - positions[keys] < style.window
    tensors = (each.transpose(0, 1) for each in (query[own], key[keys], value[keys]))
    with torch.autocast(query.device.type, enabled=False):
        return torch.nn.functional.scaled_dot_product_attention(
            *tensors, attn_mask=visible, scale=style.scale, enable_gqa=True
        ).transpose(0, 1)


class _TreeAttention(torch.autograd.Function):
    """Joins rectangles by the logs of their sums. A sink is one more, whose values are zero."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        query, key, value, sinks, layout, style = inputs
        parts = _rectangles(query, key, value, layout, style)
        if sinks is None and len(layout.parts(style.window)) == 1:
            ((_, rectangle),) = parts
            output, log = kernel_for(rectangle).forward(rectangle)
        else:
            output = query.new_zeros(*query.shape[:2], value.shape[-1], dtype=torch.float32)
            log = output.new_full(query.shape[:2], -torch.inf)
            if sinks is not None:
                log[:] = sinks
            for part, rectangle in parts:
                own, own_log = kernel_for(rectangle).forward(rectangle)
                joined = log[part.queries]
                torch.logaddexp(joined, own_log, out=joined)
                output[part.queries].lerp_(own.float(), (own_log - joined).exp_()[..., None])
            output = output.to(query.dtype)
        ctx.save_for_backward(query, key, value, output, log)
        ctx.layout, ctx.style = layout, style
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, output, log = ctx.saved_tensors
        (query, key, value), gradient = inputs, gradients[0].contiguous()
        totals = [each.new_zeros(each.shape, dtype=torch.float32) for each in inputs]
        for part, rectangle in _rectangles(query, key, value, ctx.layout, ctx.style):
            rows = part.queries
            found = kernel_for(rectangle).backward(
                rectangle, gradient[rows], output[rows], log[rows]
            )
            for total, where, each in zip(totals, (rows, part.keys, part.keys), found, strict=True):
                total[where].add_(each)
        of_sinks = None
        if ctx.needs_input_grad[3]:
            drift = (gradient.float() * output).sum(-1)
            of_sinks = -((ctx.style.sinks - log).exp() * drift).sum(0)
        return *(total.to(query.dtype) for total in totals), of_sinks, None, None


def _rectangles(
    query: Tensor, key: Tensor, value: Tensor, layout: Layout, style: Style
) -> Iterator[tuple[Part, Rectangle]]:
    for part in layout.parts(style.window):
        hidden = layout.hidden(part, style.window) if part.kind == "masked" else None
        tensors = query[part.queries], key[part.keys], value[part.keys]
        yield part, Rectangle(*tensors, style, part.kind == "causal", hidden)


def _hook(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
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
    style = Style(scaling or query.shape[-1] ** -0.5, sliding_window, softcap, s_aux)
    # Under autocast, rotary positions leave queries and keys wider than values.
    query, key, value = (
        t[0].transpose(0, 1).to(value.dtype).contiguous() for t in (query, key, value)
    )
    return agl_attend(module.layer_idx, query, key, value, style)[None], None


AttentionInterface.register(NAME, _hook)
