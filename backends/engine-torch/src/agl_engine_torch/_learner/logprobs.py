"""Log-probabilities and entropies of responses, from logits that are never all in memory."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from agl.plugin import Triplet
from agl_engine_torch._model.grammar import Grammars
from agl_engine_torch._model.runner import ModelRunner

Scores = Iterator[tuple[int, Tensor, Tensor]]
"""Each triplet's index, its response's log-probabilities, and the entropy at each token."""

_IMPOSSIBLE = -1e30  # not -inf: the entropy multiplies it by a probability of 0
_CHUNK_LOGITS = 2**25  # blocks under 32 MiB would come from glibc's heap, and fragment it
_KEPT_LOGITS = 2**27  # kept for the backward pass, which recomputes the rest


class Responses:
    """One pack's responses. Tokens sampled from the same distribution share a row of logits."""

    def __init__(
        self, paths: Mapping[int, list[int]], triplets: Sequence[Triplet], grammars: Grammars
    ) -> None:
        rows: dict[tuple[int, float, int | None], int] = {}
        self._forbidden: dict[int, np.ndarray] = {}
        """For each row under a schema, the tokens that it forbids, as packed bits."""
        self._lengths, used, targets = {}, [], []
        for index, path in paths.items():
            triplet = triplets[index]
            ids, owner = triplet.response_ids, None if triplet.schema is None else index
            kind = triplet.temperature or 1.0, owner
            own = [rows.setdefault((place, *kind), len(rows)) for place in path[-len(ids) :]]
            if triplet.schema is not None:
                constraint = grammars.constraint(triplet.schema)
                for row, token in zip(own, ids, strict=True):
                    self._forbidden[row] = np.packbits(constraint.forbidden().numpy())
                    constraint.advance(token)
            self._lengths[index] = len(ids)
            used += own
            targets += ids
        self.places = [place for place, _, _ in rows]
        self._temperatures = [temperature for _, temperature, _ in rows]
        self._used, self._targets = np.array(used), np.array(targets)

    def score(self, runner: ModelRunner, states: Tensor) -> Scores:
        """`states` are the hidden states at `self.places`."""
        most = _CHUNK_LOGITS // runner.lm_head.vocab_size
        start, chunks, order = 0, [], []
        for some in states.tensor_split(-(-len(states) // most)):
            rows = range(start, start := start + len(some))
            order.append(np.flatnonzero((self._used >= rows.start) & (self._used < rows.stop)))
            run = functools.partial(self._chunk, runner, rows, order[-1])
            kept = rows.stop * runner.lm_head.vocab_size <= _KEPT_LOGITS or not some.requires_grad
            chunks.append(run(some) if kept else checkpoint(run, some, use_reentrant=False))
        back, lengths = runner.tensor(np.concatenate(order).argsort()), [*self._lengths.values()]
        chosen, entropies = (torch.cat(t)[back].split(lengths) for t in zip(*chunks, strict=True))
        return zip(self._lengths, chosen, entropies, strict=True)

    def _chunk(self, runner: ModelRunner, rows: range, tokens: np.ndarray, states: Tensor) -> Any:
        logits = runner.logits(states)
        if set(temperatures := self._temperatures[rows.start : rows.stop]) != {1.0}:
            logits = logits / logits.new_tensor(temperatures)[:, None]
        if constrained := [row for row in rows if row in self._forbidden]:
            forbidden = np.zeros(logits.shape, bool)
            for row in constrained:
                bits = np.unpackbits(self._forbidden[row], count=logits.shape[1])
                forbidden[row - rows.start] = bits
            logits = logits.masked_fill(torch.from_numpy(forbidden).to(logits.device), _IMPOSSIBLE)
        picks = runner.tensor([self._used[tokens] - rows.start, self._targets[tokens]])
        return _LogprobsAndEntropy.apply(logits, *picks)


class _LogprobsAndEntropy(torch.autograd.Function):
    """Turns the logits into their gradient in place, where autograd would make five copies."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, rows: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        logprobs = torch.log_softmax(logits, -1, out=logits.detach())
        pieces = logprobs.split(2) if logits.is_cpu else [logprobs]  # to stay in the CPU's cache
        entropy = -torch.cat([piece.exp().mul_(piece).sum(-1) for piece in pieces])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(logprobs, entropy, rows, targets)
        return logprobs[rows, targets], entropy[rows]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor, None, None]:
        logprobs, entropy, rows, targets = ctx.saved_tensors
        grad_chosen, grad_entropy = gradients
        if grad_chosen is None:
            grad_chosen = entropy.new_zeros(len(rows))
        factor = -torch.zeros_like(entropy).index_add_(0, rows, grad_chosen)[:, None]
        if grad_entropy is not None:
            per_row = torch.zeros_like(entropy).index_add_(0, rows, grad_entropy)[:, None]
            factor = (logprobs + entropy[:, None]).mul_(-per_row).add_(factor)
        grad_logits = logprobs.exp_().mul_(factor)
        return grad_logits.index_put_((rows, targets), grad_chosen, accumulate=True), None, None
