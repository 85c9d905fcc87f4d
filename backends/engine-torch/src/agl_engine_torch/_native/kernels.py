"""The compiled kernels, on tensors. Nothing checks a pointer, so each says what it `takes`."""

import contextlib
import mmap
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from agl_engine_torch import _elementwise
from agl_engine_torch._kernels import Style
from agl_engine_torch._layout import Layout
from agl_engine_torch._native.build import library

_threads = torch.get_num_threads


def _lanes() -> int:
    return library().lanes()


def huge_pages(sizes: Sequence[int], dtype: torch.dtype) -> Sequence[Tensor]:
    """Zeros that a step reads from end to end, a fifth faster than on small pages."""
    memory = mmap.mmap(-1, max(1, sum(sizes)) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # this kernel has none
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype)[: sum(sizes)].split(list(sizes))


class Weight:
    """A copy of a frozen weight in bfloat16, in panels of two vectors' columns."""

    @staticmethod
    def takes(weight: Tensor) -> bool:
        if weight.dtype != torch.float32 or len(weight) % (2 * _lanes()):
            return False
        return all(torch.equal(rows, rows.bfloat16().float()) for rows in weight.split(256))

    def __init__(self, weight: Tensor, memory: Tensor) -> None:
        self._columns, self._depth = weight.shape
        self._project = library().project
        panels = weight.bfloat16().unflatten(0, (-1, 2, _lanes()))
        self._panels = memory.view(len(panels), -1, _lanes(), 2).copy_(panels.permute(0, 3, 2, 1))

    def adapter(self, downs: Tensor, ups: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor] | None:
        """From [depth, all ranks], and each part's [columns, rank] with its scale folded in."""
        panel, rank = 2 * _lanes(), ups[0].shape[1]
        if rank % _lanes() or any(len(up) % panel or up.shape[1] != rank for up in ups):
            return None
        if sum(map(len, ups)) != self._columns:  # a layer among them has no adapter
            return None
        offsets = [n * rank for n, up in enumerate(ups) for _ in range(len(up) // panel)]
        panels = torch.cat(list(ups)).float().unflatten(0, (-1, panel)).mT.contiguous()
        return downs.contiguous(), panels, torch.tensor(offsets)

    def __call__(self, x: Tensor, adapter: tuple[Tensor, Tensor, Tensor] | None = None) -> Tensor:
        x, (rows, depth) = x.contiguous(), x.shape
        assert depth == self._depth and x.dtype == torch.float32
        output, lora = x.new_empty((rows, self._columns)), (None, None, 0, None, 0, None)
        if adapter:
            downs, ups, offsets = adapter
            inner = x.new_empty((rows, ranks := downs.shape[1]))
            lora = inner.data_ptr(), downs.data_ptr(), ranks, ups.data_ptr(), ups.shape[1]
            lora += (offsets.data_ptr(),)
        sizes = rows, depth, self._columns
        self._project(
            _threads(), x.data_ptr(), output.data_ptr(), *sizes, self._panels.data_ptr(), *lora
        )
        return output


def norm(x: Tensor, weight: Tensor, epsilon: float) -> Any:
    if weight.requires_grad or x.shape[-1] % 16:
        return _elementwise.norm(x, weight, epsilon)
    x = x.contiguous()
    return (
        _Paired.apply(_norm, x, weight, epsilon)
        if x.requires_grad
        else _norm(x, None, weight, epsilon)
    )


def _norm(x: Tensor, gradient: Tensor | None, weight: Tensor, epsilon: float) -> Tensor:
    output, width = torch.empty_like(x), x.shape[-1]
    pointers = x.data_ptr(), _pointer(gradient), output.data_ptr()
    library().norm(_threads(), *pointers, x.numel() // width, width, weight.data_ptr(), epsilon)
    return output


def gate(x: Tensor) -> Any:
    if x.shape[-1] % 32:
        return _elementwise.gate(x)
    return _Paired.apply(_gate, x.contiguous()) if x.requires_grad else _gate(x.contiguous(), None)


def _gate(x: Tensor, gradient: Tensor | None) -> Tensor:
    rows, width = x.shape[0], x.shape[1] // 2
    output = x.new_empty((rows, width)) if gradient is None else torch.empty_like(x)
    library().gate(_threads(), x.data_ptr(), _pointer(gradient), output.data_ptr(), rows, width)
    return output


def rotate(x: Tensor, cos: Tensor, signed_sin: Tensor) -> Any:
    if x.shape[-1] % 32 or cos.shape[-1] != x.shape[-1]:
        return _elementwise.rotate(x, cos, signed_sin)
    turn = cos.contiguous(), signed_sin.contiguous()
    return _Paired.apply(_rotate, x, *turn) if x.requires_grad else _rotate(x, None, *turn)


def _rotate(x: Tensor, gradient: Tensor | None, cos: Tensor, signed_sin: Tensor) -> Tensor:
    x, output = _by_token(x if gradient is None else gradient), x.new_empty(x.shape)
    turn = cos.data_ptr(), signed_sin.data_ptr(), 1 if gradient is None else -1
    library().rotate(_threads(), x.data_ptr(), x.stride(0), output.data_ptr(), *x.shape, *turn)
    return output


class _Paired(torch.autograd.Function):
    """A kernel that gives its input's gradient when it is handed its output's."""

    @staticmethod
    def forward(ctx: Any, kernel: Any, x: Tensor, *others: Any) -> Tensor:
        ctx.kernel, ctx.others = kernel, others
        ctx.save_for_backward(x)
        return kernel(x, None, *others)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        of_x = ctx.kernel(*ctx.saved_tensors, gradients[0].contiguous(), *ctx.others)
        return None, of_x, *[None] * len(ctx.others)


def takes_attention(query: Tensor, value: Tensor, style: Style) -> bool:
    width, is_plain = query.shape[-1], not style.softcap and style.sinks is None
    return is_plain and query.dtype == torch.float32 and width == value.shape[-1] and not width % 16


class TreeAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        *tensors, ctx.layout, ctx.style = inputs
        query, key, value = map(_by_token, tensors)
        output, log = query.new_empty(query.shape), query.new_empty(query.shape[:2])
        ctx.save_for_backward(*(saved := (query, key, value, output, log)))
        library().tree_forward(*_tree_arguments(ctx.layout, ctx.style, saved))
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        query, key, *_ = saved = ctx.saved_tensors
        (length, key_heads, width), gradient = key.shape, gradients[0].contiguous()
        stripes = -(-_threads() // key_heads)
        of_query, of_pairs = (
            torch.empty_like(gradient),
            query.new_zeros(2, stripes, key_heads, length, width),
        )
        pointers = (each.data_ptr() for each in (gradient, of_query, *of_pairs))
        library().tree_backward(*_tree_arguments(ctx.layout, ctx.style, saved), *pointers, stripes)
        of_pairs = of_pairs.sum(1) if stripes > 1 else of_pairs[:, 0]
        return of_query, *of_pairs.transpose(1, 2), None, None


def _tree_arguments(layout: Layout, style: Style, tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    query, key, value, output, log = tensors
    assert layout.table.shape[1] == len(key) == len(value) == layout.earlier + len(query)
    return (
        *(_threads(), layout.table.data_ptr(), len(query), len(key)),
        *_attention_arguments(query, key, value, style),
        *(output.data_ptr(), log.data_ptr()),
    )


def decode(
    step: tuple[Any, ...], query: Tensor, key: Tensor, value: Tensor, style: Style, *stores: Tensor
) -> Tensor:
    """`step` has the arguments that all layers share. `stores` are the cache's and the blocks'."""
    query, key, value, output = *map(_by_token, (query, key, value)), query.new_empty(query.shape)
    pointers = (each.data_ptr() for each in (*stores, output))
    library().decode(_threads(), *step, *_attention_arguments(query, key, value, style), *pointers)
    return output


def _attention_arguments(
    query: Tensor, key: Tensor, value: Tensor, style: Style
) -> tuple[Any, ...]:
    return (
        *(query.shape[1], *key.shape[1:], style.window or 0, style.scale),
        *(query.data_ptr(), query.stride(0), key.data_ptr(), key.stride(0)),
        *(value.data_ptr(), value.stride(0)),
    )


def _by_token(x: Tensor) -> Tensor:
    """With each token's heads together."""
    return x if x.stride()[1:] == (x.shape[2], 1) else x.contiguous()


def _pointer(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()
