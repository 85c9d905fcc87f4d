"""Samples a token for each of many replies at once, on the device that holds their logits."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_SPAN = 128
_TOP_P_CANDIDATES = 512


class SamplingParams(NamedTuple):
    row: int
    temperature: float
    top_p: float
    forbidden: Tensor | None
    uniform: float
    """A random number in [0, 1), which picks the token."""


def sample_tokens(logits: Tensor, params: Sequence[SamplingParams]) -> list[tuple[int, float]]:
    """Returns each token and its log-probability. A greedy one is scored at temperature 1.

    It overwrites the logits.
    """
    device = logits.device
    wide = torch.float64 if device.type in ("cpu", "cuda") else torch.float32
    # Replies that are identical so far share one distribution.
    keys = [(*each[:3], id(each.forbidden)) for each in params]
    distinct = dict(zip(keys, params, strict=True))
    probabilities = _distributions(logits, list(distinct.values()))
    weights = _apply_top_p(probabilities, [each.top_p for each in distinct.values()])
    if padding := -weights.shape[1] % _SPAN:
        weights = torch.nn.functional.pad(weights, (0, padding))
    numbers = {key: number for number, key in enumerate(distinct)}
    rows = torch.tensor([numbers[key] for key in keys], device=device)
    # First a span of tokens and then one within it: a running sum over them all is slow.
    spans, tokens = weights.unflatten(1, (-1, _SPAN)), torch.zeros_like(rows)
    greedy = [each.temperature == 0 for each in params]
    if not all(greedy):
        uniforms = torch.tensor([[each.uniform] for each in params], dtype=wide, device=device)
        span, uniforms = _inverse_cdf(spans.sum(-1)[rows].to(wide), uniforms)
        tokens = span * _SPAN + _inverse_cdf(spans[rows, span].to(wide), uniforms)[0]
    if any(greedy):
        span = spans.amax(-1).argmax(-1)[rows]
        likeliest = span * _SPAN + spans[rows, span].argmax(-1)
        tokens = torch.where(torch.tensor(greedy, device=device), likeliest, tokens)
    tokens = tokens.clamp(max=probabilities.shape[1] - 1)  # NaN logits may point past the end
    found = torch.stack([tokens.to(wide), probabilities[rows, tokens].to(wide).log()], 1)
    return [(int(token), logprob) for token, logprob in found.tolist()]


def _distributions(logits: Tensor, distinct: list[SamplingParams]) -> Tensor:
    if (rows := [each.row for each in distinct]) != list(range(len(logits))):
        logits = logits[rows]
    if set(temperatures := [each.temperature or 1 for each in distinct]) != {1}:
        logits /= logits.new_tensor(temperatures)[:, None]
    if masks := {n: p.forbidden for n, p in enumerate(distinct) if p.forbidden is not None}:
        forbidden = torch.zeros_like(logits, dtype=torch.bool)
        forbidden[list(masks)] = torch.stack(list(masks.values())).to(logits.device)
        logits.masked_fill_(forbidden, -torch.inf)
    return torch.softmax(logits, -1, out=logits)


def _apply_top_p(probabilities: Tensor, top_ps: list[float]) -> Tensor:
    if not (rows := [row for row, top_p in enumerate(top_ps) if top_p < 1]):
        return probabilities
    some, wanted = probabilities[rows], probabilities.new_tensor(top_ps)[rows, None]
    ranked = some.topk(min(_TOP_P_CANDIDATES, some.shape[1])).values
    if (ranked.sum(-1, keepdim=True) < wanted).any():
        ranked = some.sort(descending=True).values
    last = (ranked.cumsum(-1)[:, :-1] < wanted).sum(-1, keepdim=True)
    weights = probabilities.clone()
    weights[rows] = some * (some >= ranked.gather(1, last))
    return weights


def _inverse_cdf(weights: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """The entry that each uniform number falls in, never one of weight 0, and where within it."""
    bounds = weights.cumsum(-1)
    targets = uniforms.clamp(0, 1 - 2 * torch.finfo(bounds.dtype).eps) * bounds[:, -1:]
    # A parallel running sum may rise by a rounding error at an entry of no weight.
    passed = (bounds > targets) & (weights > 0)
    last = weights.shape[1] - 1 - (weights > 0).flip(-1).byte().argmax(-1, keepdim=True)
    index = torch.where(passed.any(-1, keepdim=True), passed.byte().argmax(-1, keepdim=True), last)
    weight = weights.gather(1, index)
    return index[:, 0], (targets - bounds.gather(1, index) + weight) / weight
