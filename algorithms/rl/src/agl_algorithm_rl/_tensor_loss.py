"""The base of this package's losses, which also serves a learner that takes no tensors."""

import abc
from collections.abc import Sequence

import torch


class TensorLoss(abc.ABC):
    @abc.abstractmethod
    def term(self, index: int, logprobs: torch.Tensor, entropies: torch.Tensor) -> torch.Tensor: ...

    def gradients(self, logprobs: Sequence[Sequence[float]]) -> tuple[float, list[list[float]]]:
        """A sampled token's `-logprob` stands in for its entropy, which it equals on average."""
        scores = [torch.tensor(each, requires_grad=True) for each in logprobs]
        terms = [self.term(index, each, -each.detach()) for index, each in enumerate(scores)]
        total = torch.stack(terms).sum()
        return total.item(), [each.tolist() for each in torch.autograd.grad(total, scores)]


class WeightedLogprobs(TensorLoss):
    """The sum of each reply's log-probability times its weight."""

    def __init__(self, weights: Sequence[float]) -> None:
        self._weights = weights
        # By index, since a learner that runs out of memory scores some replies again.
        self._entropies: dict[int, tuple[float, int]] = {}

    def term(self, index: int, logprobs: torch.Tensor, entropies: torch.Tensor) -> torch.Tensor:
        self._entropies[index] = entropies.detach().sum().item(), len(entropies)
        return self._weights[index] * logprobs.sum()

    def mean_entropy(self) -> float:
        total, tokens = map(sum, zip(*self._entropies.values(), strict=True))
        return total / tokens
