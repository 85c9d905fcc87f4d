"""Attention over one rectangle, with the log of its softmax's sum, by which rectangles join.

Tensors are [token, head, width]. The backward pass takes the joined output and the joined log.
"""

import functools
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

logger = logging.getLogger("agl")

HIDDEN = -1e30  # not -inf: a query may see nothing in one of its rectangles
_MOST_SCORES = 2**24
_aten: Any = torch.ops.aten


@dataclass(frozen=True)
class Style:
    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None


@dataclass(frozen=True)
class Rectangle:
    query: Tensor
    key: Tensor
    value: Tensor
    style: Style
    causal: bool = False
    hidden: Tensor | None = None


class Plain:
    """Runs anywhere, a few queries at a time."""

    def forward(self, part: Rectangle) -> tuple[Tensor, Tensor]:
        outputs, logs = [], []
        for _, keys, scores, _ in self._scores(part):
            logs.append(scores.logsumexp(-1))
            weights = scores.softmax(-1).to(part.value.dtype)
            outputs.append(torch.einsum("hqgk,khd->qhgd", weights, part.value[keys]))
        return torch.cat(outputs).flatten(1, 2), torch.cat(logs, 1).transpose(0, 1).flatten(1)

    def backward(
        self, part: Rectangle, gradient: Tensor, output: Tensor, log: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        drift = (gradient.float() * output).sum(-1)
        query, gradient, drift, log = (
            each.unflatten(1, (part.key.shape[1], -1))
            for each in (part.query, gradient, drift, log)
        )
        of_query = torch.empty_like(query)
        of_key, of_value = (torch.zeros_like(t, dtype=log.dtype) for t in (part.key, part.value))
        for rows, keys, scores, slope in self._scores(part):
            weights = scores.sub_(log[rows].transpose(0, 1)[..., None]).exp_()
            of_value[keys] += torch.einsum("hqgk,qhgd->khd", weights.to(query), gradient[rows])
            pull = torch.einsum("qhgd,khd->hqgk", gradient[rows], part.value[keys]).float()
            pull = pull.sub_(drift[rows].transpose(0, 1)[..., None]).mul_(weights).mul_(slope)
            of_query[rows] = torch.einsum("hqgk,khd->qhgd", pull.to(query), part.key[keys])
            of_key[keys] += torch.einsum("hqgk,qhgd->khd", pull.to(query), query[rows])
        return of_query.flatten(1, 2), of_key, of_value

    def _scores(self, part: Rectangle) -> Iterator[tuple[slice, slice, Tensor, Tensor | float]]:
        """[key head, query, head in its group, key], and their slope in the raw products."""
        (queries, heads, _), (length, key_heads, _) = part.query.shape, part.key.shape
        step, style = max(1, _MOST_SCORES // (heads * length)), part.style
        for start in range(0, queries, step):
            rows = slice(start, min(start + step, queries))
            keys = slice(min(rows.stop, length) if part.causal else length)
            query = part.query[rows].unflatten(1, (key_heads, -1))
            scores = torch.einsum("qhgd,khd->hqgk", query, part.key[keys]).float() * style.scale
            slope = style.scale
            if style.softcap:
                scores = scores.div_(style.softcap).tanh_()
                slope, scores = slope * (1 - scores.square()), scores.mul_(style.softcap)
            if part.causal:
                ones = scores.new_ones(len(query), keys.stop, dtype=torch.bool)
                scores.masked_fill_(ones.triu(start + 1)[:, None], HIDDEN)
            elif part.hidden is not None:
                scores.masked_fill_(part.hidden[rows, None], HIDDEN)
            yield rows, keys, scores, slope


class FlashCPU:
    def forward(self, part: Rectangle) -> tuple[Tensor, Tensor]:
        found = _aten._scaled_dot_product_flash_attention_for_cpu(
            *_by_head(part.query, part.key, part.value), 0.0, part.causal, **self._options(part)
        )
        return _by_token(*found)

    def backward(
        self, part: Rectangle, gradient: Tensor, output: Tensor, log: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        tensors = _by_head(gradient, part.query, part.key, part.value, output, log)
        found = _aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *tensors, 0.0, part.causal, **self._options(part)
        )
        return _by_token(*found)

    def _options(self, part: Rectangle) -> dict[str, Any]:
        mask = None if part.hidden is None else part.hidden.to(part.query.dtype) * HIDDEN
        return {"attn_mask": mask, "scale": part.style.scale}


class FlashCUDA:
    """Takes no mask, and no float32."""

    def forward(self, part: Rectangle) -> tuple[Tensor, Tensor]:
        tensors = _by_head(part.query, part.key, part.value)
        found = _aten._scaled_dot_product_flash_attention(
            *tensors, 0.0, part.causal, scale=part.style.scale
        )
        self._unused = found[2:4], found[6:8]  # of ragged batches and of dropout
        return _by_token(*found[:2])

    def backward(
        self, part: Rectangle, gradient: Tensor, output: Tensor, log: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        *tensors, log = _by_head(gradient, part.query, part.key, part.value, output, log)
        (ragged, dropout), sizes = self._unused, (len(part.query), len(part.key))
        found = _aten._scaled_dot_product_flash_attention_backward(
            *(*tensors, log.contiguous(), *ragged, *sizes, 0.0, part.causal, *dropout),
            scale=part.style.scale,
        )
        return _by_token(*found)


Kernel = Plain | FlashCPU | FlashCUDA
_PLAIN = Plain()


def kernel_for(part: Rectangle) -> Kernel:
    query, width = part.query, part.query.shape[-1]
    if part.style.softcap or part.value.shape[-1] != width:
        return _PLAIN
    if not query.is_cpu and (part.hidden is not None or query.dtype == torch.float32):
        return _PLAIN
    return _flash(query.device, query.dtype, query.shape[1], part.key.shape[1], width)


@functools.cache
def _flash(device: torch.device, dtype: torch.dtype, heads: int, keys: int, width: int) -> Kernel:
    """These operators are not public, so one is used only once it has matched the plain kernel."""
    if device.type not in ("cpu", "cuda"):
        return _PLAIN
    flash = FlashCPU() if device.type == "cpu" else FlashCUDA()
    draws, oblong = torch.Generator().manual_seed(0), device.type == "cpu"
    try:
        for causal, queries in ((True, 40 if oblong else 24), (False, 40)):
            shapes = [(queries, heads), (queries, heads), (24, keys), (24, keys)]
            gradient, *tensors = (
                torch.randn(*shape, width, generator=draws).to(device, dtype) for shape in shapes
            )
            part = Rectangle(tensors[0], tensors[1], tensors[2], Style(width**-0.5), causal)
            output, log = _PLAIN.forward(part)
            joined = (gradient, output / 2, log + 1)
            wanted = (output, log, *_PLAIN.backward(part, *joined))
            found = (*flash.forward(part), *flash.backward(part, *joined))
            for ours, theirs in zip(wanted, found, strict=True):
                error = (theirs.float() - ours).norm() / ours.float().norm()
                if not error < (1e-4 if dtype == torch.float32 else 0.03):
                    raise RuntimeError(f"its result is off by {error:.1%}")
    except Exception as reason:
        logger.warning("Flash attention does not work here (%s): using a slower kernel.", reason)
        return _PLAIN
    return flash


def _by_head(*tensors: Tensor) -> tuple[Any, ...]:
    return tuple(each.transpose(0, 1)[None] for each in tensors)


def _by_token(*tensors: Tensor) -> Any:
    return tuple(each[0].transpose(0, 1) for each in tensors)
