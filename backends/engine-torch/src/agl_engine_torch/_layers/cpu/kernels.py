"""Calls the compiled kernels on tensors. The C++ checks nothing, so shapes are checked here."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from agl_engine_torch._layers.cpu.build import load
from agl_engine_torch._layers.cpu.structures import Step

_threads = torch.get_num_threads


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor | None:
    if weight.requires_grad or x.shape[-1] % 16:
        return None
    return _run(_rms_norm, x.contiguous(), weight, epsilon)


def _rms_norm(x: Tensor, gradient: Tensor | None, weight: Tensor, epsilon: float) -> Tensor:
    output, width = torch.empty_like(x), x.shape[-1]
    pointers = x.data_ptr(), _pointer(gradient), output.data_ptr()
    load().rms_norm(_threads(), *pointers, x.numel() // width, width, weight.data_ptr(), epsilon)
    return output


def silu_and_mul(x: Tensor) -> Tensor | None:
    return None if x.shape[-1] % 32 else _run(_silu_and_mul, x.contiguous())


def _silu_and_mul(x: Tensor, gradient: Tensor | None) -> Tensor:
    rows, width = x.shape[0], x.shape[1] // 2
    output = x.new_empty((rows, width)) if gradient is None else torch.empty_like(x)
    pointers = x.data_ptr(), _pointer(gradient), output.data_ptr()
    load().silu_and_mul(_threads(), *pointers, rows, width)
    return output


def apply_rope(x: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor | None:
    if x.shape[-1] % 32 or cos.shape[-1] != x.shape[-1]:
        return None
    return _run(_apply_rope, x, cos.contiguous(), signed_sin.contiguous())


def _apply_rope(x: Tensor, gradient: Tensor | None, cos: Tensor, signed_sin: Tensor) -> Tensor:
    x, output = _contiguous_heads(x if gradient is None else gradient), x.new_empty(x.shape)
    rope = cos.data_ptr(), signed_sin.data_ptr(), 1 if gradient is None else -1
    load().apply_rope(_threads(), x.data_ptr(), x.stride(0), output.data_ptr(), *x.shape, *rope)
    return output


def _run(kernel: Any, x: Tensor, *others: Any) -> Any:
    """`kernel(x, None, ...)` is the forward pass, and `kernel(x, gradient, ...)` the backward."""
    return _Elementwise.apply(kernel, x, *others) if x.requires_grad else kernel(x, None, *others)


class _Elementwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Any, x: Tensor, *others: Any) -> Tensor:
        ctx.kernel, ctx.others = kernel, others
        ctx.save_for_backward(x)
        return kernel(x, None, *others)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        grad_x = ctx.kernel(*ctx.saved_tensors, gradients[0].contiguous(), *ctx.others)
        return None, grad_x, *[None] * len(ctx.others)


def tree_attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, table: Tensor
) -> Any:
    """Query i sees key j if `table[0, j] <= i < table[1, j]`. `table[2]` holds the positions."""
    if not _supports_attention(q, v):
        return None
    assert table.shape[1] == len(k) == len(v) >= len(q)
    return _TreeAttention.apply(q, k, v, scale, window, table)


class _TreeAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        q, k, v = map(_contiguous_heads, inputs[:3])
        output, lse = q.new_empty(q.shape), q.new_empty(q.shape[:2])
        ctx.mask = inputs[3:]
        ctx.save_for_backward(*(saved := (q, k, v, output, lse)))
        load().tree_forward(*_tree_arguments(saved, *ctx.mask))
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        q, k, *_ = saved = ctx.saved_tensors
        (length, key_heads, width), gradient = k.shape, gradients[0].contiguous()
        stripes = -(-_threads() // key_heads)
        grad_query = torch.empty_like(gradient)
        grad_kv = q.new_zeros(2, stripes, key_heads, length, width)
        pointers = (each.data_ptr() for each in (gradient, grad_query, *grad_kv))
        load().tree_backward(*_tree_arguments(saved, *ctx.mask), *pointers, stripes)
        grad_kv = grad_kv.sum(1) if stripes > 1 else grad_kv[:, 0]
        return grad_query, *grad_kv.transpose(1, 2), None, None, None


def _tree_arguments(saved: Any, scale: float, window: int | None, table: Tensor) -> list[Any]:
    q, k, v, output, lse = saved
    tree = _threads(), table.data_ptr(), len(q), len(k)
    return [*tree, *_qkv_arguments(q, k, v, scale, window), output.data_ptr(), lse.data_ptr()]


def decode_attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, step: Step, *caches: Tensor
) -> Tensor | None:
    """Stores one new key and value for each sequence in both `caches`, and then attends."""
    if not _supports_attention(q, v):
        return None
    q, k, v = map(_contiguous_heads, (q, k, v))
    output = q.new_empty(q.shape)
    arguments = _qkv_arguments(q, k, v, scale, window)
    load().decode(
        _threads(), ctypes.byref(step), *arguments, *(each.data_ptr() for each in (*caches, output))
    )
    return output


def _supports_attention(q: Tensor, v: Tensor) -> bool:
    width = q.shape[-1]
    return q.dtype == torch.float32 and width == v.shape[-1] and not width % 16


def _qkv_arguments(q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> list[Any]:
    tensors = (each for x in (q, k, v) for each in (x.data_ptr(), x.stride(0)))
    return [q.shape[1], *k.shape[1:], window or 0, scale, *tensors]


def _contiguous_heads(x: Tensor) -> Tensor:
    """The kernels take any stride between tokens, but none within a token."""
    return x if x.stride()[1:] == (x.shape[2], 1) else x.contiguous()


def _pointer(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()
