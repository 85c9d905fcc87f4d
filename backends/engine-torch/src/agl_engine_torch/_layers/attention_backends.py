"""Attention over one block of the mask, returning the log-sum-exp (`lse`) that merges blocks.

Tensors are [token, head, width]. A backward pass takes the output and `lse` of all blocks merged.
"""

import functools
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

logger = logging.getLogger("agl")

MASKED = -1e30  # not -inf: a query may see nothing in one of its blocks
_MAX_SCORES = 2**24
_aten: Any = torch.ops.aten
Gradients = tuple[Tensor, Tensor, Tensor]


@dataclass(frozen=True)
class AttentionParams:
    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None

    @property
    def is_standard(self) -> bool:
        """A plain softmax, which is all that fused kernels compute."""
        return not self.softcap and self.sinks is None


@dataclass(frozen=True)
class BlockInputs:
    query: Tensor
    key: Tensor
    value: Tensor
    params: AttentionParams
    causal: bool = False
    masked: Tensor | None = None


class MathBackend:
    """The reference, in plain PyTorch. It takes a few queries at a time, to bound its memory.

    Scores are multiplied in float32, as in a fused kernel. Qwen2.5's reach the thousands, where
    bfloat16 rounds to a multiple of 8.
    """

    def forward(self, block: BlockInputs) -> tuple[Tensor, Tensor]:
        outputs, lses = [], []
        for _, keys, scores, _ in self._scores(block):
            lses.append(scores.logsumexp(-1))
            weights = scores.softmax(-1).to(block.value.dtype)
            outputs.append(torch.einsum("hqgk,khd->qhgd", weights, block.value[keys]))
        return torch.cat(outputs).flatten(1, 2), torch.cat(lses, 1).transpose(0, 1).flatten(1)

    def backward(self, block: BlockInputs, grad: Tensor, output: Tensor, lse: Tensor) -> Gradients:
        delta = (grad.float() * output).sum(-1)
        key, value = block.key.float(), block.value.float()
        query, grad, delta, lse = (
            each.unflatten(1, (key.shape[1], -1)).float()
            for each in (block.query, grad, delta, lse)
        )
        grad_q = torch.empty_like(query)
        grad_k, grad_v = torch.zeros_like(key), torch.zeros_like(value)
        for rows, keys, scores, slope in self._scores(block):
            weights = scores.sub_(lse[rows].transpose(0, 1)[..., None]).exp_()
            grad_v[keys] += torch.einsum("hqgk,qhgd->khd", weights, grad[rows])
            grad_scores = torch.einsum("qhgd,khd->hqgk", grad[rows], value[keys])
            grad_scores.sub_(delta[rows].transpose(0, 1)[..., None]).mul_(weights).mul_(slope)
            grad_q[rows] = torch.einsum("hqgk,khd->qhgd", grad_scores, key[keys])
            grad_k[keys] += torch.einsum("hqgk,qhgd->khd", grad_scores, query[rows])
        return grad_q.flatten(1, 2), grad_k, grad_v

    def _scores(self, block: BlockInputs) -> Iterator[tuple[slice, slice, Tensor, Tensor | float]]:
        """Scores as [key head, query, head in its group, key], and their derivative by q·k."""
        (queries, heads, _), (length, key_heads, _) = block.query.shape, block.key.shape
        step, params = max(1, _MAX_SCORES // (heads * length)), block.params
        key = block.key.float()
        for start in range(0, queries, step):
            rows = slice(start, min(start + step, queries))
            keys = slice(min(rows.stop, length) if block.causal else length)
            query = block.query[rows].unflatten(1, (key_heads, -1)).float()
            scores = torch.einsum("qhgd,khd->hqgk", query, key[keys]) * params.scale
            slope = params.scale
            if params.softcap:
                scores = scores.div_(params.softcap).tanh_()
                slope, scores = slope * (1 - scores.square()), scores.mul_(params.softcap)
            if block.causal:
                ones = scores.new_ones(len(query), keys.stop, dtype=torch.bool)
                scores.masked_fill_(ones.triu(start + 1)[:, None], MASKED)
            elif block.masked is not None:
                scores.masked_fill_(block.masked[rows, None], MASKED)
            yield rows, keys, scores, slope


class FlashCPUBackend:
    def forward(self, block: BlockInputs) -> tuple[Tensor, Tensor]:
        tensors = _by_head(block.query, block.key, block.value)
        found = _aten._scaled_dot_product_flash_attention_for_cpu(*tensors, **self._options(block))
        return _by_token(*found)

    def backward(self, block: BlockInputs, grad: Tensor, output: Tensor, lse: Tensor) -> Gradients:
        tensors = _by_head(grad, block.query, block.key, block.value, output, lse)
        backward = _aten._scaled_dot_product_flash_attention_for_cpu_backward
        return _by_token(*backward(*tensors, **self._options(block)))

    def _options(self, block: BlockInputs) -> dict[str, Any]:
        mask = None if block.masked is None else block.masked.to(block.query.dtype) * MASKED
        return dict(dropout_p=0.0, is_causal=block.causal, attn_mask=mask, scale=block.params.scale)


class FlashCUDABackend:
    """Takes no mask, and no float32."""

    def forward(self, block: BlockInputs) -> tuple[Tensor, Tensor]:
        tensors = _by_head(block.query, block.key, block.value)
        found = _aten._scaled_dot_product_flash_attention(
            *tensors, 0.0, block.causal, scale=block.params.scale
        )
        self._unused = found[2:4], found[6:8]  # for ragged batches and dropout
        return _by_token(*found[:2])

    def backward(self, block: BlockInputs, grad: Tensor, output: Tensor, lse: Tensor) -> Gradients:
        *tensors, lse = _by_head(grad, block.query, block.key, block.value, output, lse)
        (ragged, dropout), sizes = self._unused, (len(block.query), len(block.key))
        found = _aten._scaled_dot_product_flash_attention_backward(
            *(*tensors, lse.contiguous(), *ragged, *sizes, 0.0, block.causal, *dropout),
            scale=block.params.scale,
        )
        return _by_token(*found)


Backend = MathBackend | FlashCPUBackend | FlashCUDABackend
_MATH = MathBackend()


def backend_for(block: BlockInputs) -> Backend:
    query, width = block.query, block.query.shape[-1]
    if block.params.softcap or block.value.shape[-1] != width:
        return _MATH
    if not query.is_cpu and (block.masked is not None or query.dtype == torch.float32):
        return _MATH
    return _flash(query.device, query.dtype, query.shape[1], block.key.shape[1], width)


@functools.cache
def _flash(device: torch.device, dtype: torch.dtype, heads: int, keys: int, width: int) -> Backend:
    """These torch operators are private, so one is used only after it matches MathBackend."""
    if device.type not in ("cpu", "cuda"):
        return _MATH
    flash = FlashCPUBackend() if device.type == "cpu" else FlashCUDABackend()
    rng, on_cpu = torch.Generator().manual_seed(0), device.type == "cpu"
    try:
        for causal, queries in ((True, 40 if on_cpu else 24), (False, 40)):
            shapes = 2 * [(queries, heads, width)] + 2 * [(24, keys, width)]
            grad, q, k, v = (torch.randn(s, generator=rng).to(device, dtype) for s in shapes)
            block = BlockInputs(q, k, v, AttentionParams(width**-0.5), causal)
            output, lse = _MATH.forward(block)
            joined = (grad, output / 2, lse + 1)
            wanted = (output, lse, *_MATH.backward(block, *joined))
            found = (*flash.forward(block), *flash.backward(block, *joined))
            for ours, theirs in zip(wanted, found, strict=True):
                error = (theirs.float() - ours).norm() / ours.float().norm()
                if not error < (1e-4 if dtype == torch.float32 else 0.03):
                    raise RuntimeError(f"its result is off by {error:.1%}")
    except Exception as reason:
        logger.warning("Flash attention does not work here (%s): using a slower kernel.", reason)
        return _MATH
    return flash


def _by_head(*tensors: Tensor) -> tuple[Any, ...]:
    return tuple(each.transpose(0, 1)[None] for each in tensors)


def _by_token(*tensors: Tensor) -> Any:
    return tuple(each[0].transpose(0, 1) for each in tensors)
