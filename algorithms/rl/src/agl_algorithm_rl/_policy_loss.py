"""The policy loss of GRPO and PPO: a clipped ratio, with optional KL and entropy terms."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import torch

from agl import AGLError, UsageError
from agl_algorithm_rl._batch import CallAdvantages
from agl_algorithm_rl._options import PolicyOptions
from agl_algorithm_rl._tensor_loss import TensorLoss

_CONSTANT_LENGTH = 512  # any would do: Adam's steps do not depend on the loss's scale


def clipped_surrogate(
    ratio: torch.Tensor, advantage: torch.Tensor, low: float, high: float
) -> torch.Tensor:
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)


Surrogate = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
"""(log-probabilities, the old ones, advantages) to the loss of each token."""


def token_clipped(
    logprobs: torch.Tensor, old: torch.Tensor, advantages: torch.Tensor, low: float, high: float
) -> torch.Tensor:
    return clipped_surrogate((logprobs - old).exp(), advantages, low, high)


def gspo(
    logprobs: torch.Tensor, old: torch.Tensor, advantages: torch.Tensor, low: float, high: float
) -> torch.Tensor:
    """Clips a whole reply, by the geometric mean of its tokens' ratios."""
    log_ratio = logprobs - logprobs.detach() + (logprobs - old).mean().detach()
    return clipped_surrogate(log_ratio.exp(), advantages, low, high)


def cispo(
    logprobs: torch.Tensor, old: torch.Tensor, advantages: torch.Tensor, low: float, high: float
) -> torch.Tensor:
    """Clips a token's weight and not its update, so that every token keeps a gradient."""
    return -(logprobs - old).exp().clamp(1 - low, 1 + high).detach() * advantages * logprobs


LOSSES = {"clipped": token_clipped, "gspo": gspo, "cispo": cispo}


def kl_estimate(logprobs: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
    """The k3 estimator: never negative, and unbiased for tokens drawn from the policy."""
    gap = (reference - logprobs).clamp(-20, 20)
    return gap.exp() - gap - 1


def token_weights(lengths: Sequence[int], options: PolicyOptions) -> list[float]:
    """The weight of one token in each rollout, given the rollouts' numbers of response tokens."""
    if options.loss_average == "rollout":
        return [1 / (len(lengths) * length) for length in lengths]
    if options.loss_average == "constant":
        return [1 / (len(lengths) * _CONSTANT_LENGTH)] * len(lengths)
    return [1 / sum(lengths)] * len(lengths)


class PolicyLoss(TensorLoss):
    """The loss of one update, call by call, with its statistics.

    A call from before `version` is stale. Its ratio is clipped against the weights that the step
    began with, and each token is weighted by how much likelier it is now than when it was sampled.
    """

    def __init__(
        self,
        rollouts: Sequence[CallAdvantages],
        options: PolicyOptions,
        version: int = 0,
        surrogate: Surrogate | None = None,
    ) -> None:
        lengths = [sum(len(call.response_ids) for call, _ in calls) for calls in rollouts]
        weights = token_weights(lengths, options)
        self.triplets = [call for calls in rollouts for call, _ in calls]
        self.reference: list[list[float]] | None = None
        self.old_logprobs: list[list[float]] | None = None
        """Scores under the weights that the step began with, if they have changed since."""
        self.scored: dict[int, list[float]] = {}
        """What the learner gave each call, by the call's `id()`."""
        self._advantages = [advantage for calls in rollouts for _, advantage in calls]
        self._weights = [w for calls, w in zip(rollouts, weights, strict=True) for _ in calls]
        self._options = options
        self._version = version
        low, high = options.clips
        self._surrogate = surrogate or functools.partial(token_clipped, low=low, high=high)
        self._sums: dict[str, float] = defaultdict(float)
        self._tokens: Counter[str] = Counter()

    def term(self, index: int, logprobs: torch.Tensor, entropies: torch.Tensor) -> torch.Tensor:
        options, triplet = self._options, self.triplets[index]
        low, high = options.clips
        old = sampled = logprobs.new_tensor(triplet.logprobs)
        self.scored[id(triplet)] = logprobs.tolist()
        observed = {"entropy": entropies}
        if triplet.policy_version >= self._version:
            observed["logprob_gap"] = (logprobs - sampled).abs()
        elif self.old_logprobs:
            old = logprobs.new_tensor(self.old_logprobs[index])
        else:
            old = logprobs.detach()
        importance = (old - sampled).exp().clamp(max=options.importance_cap)
        ratio, advantage = (logprobs - old).exp(), logprobs.new_tensor(self._advantages[index])
        loss = self._surrogate(logprobs, old, advantage.expand_as(logprobs))
        if not isinstance(loss, torch.Tensor) or loss.shape != logprobs.shape:
            raise AGLError("`loss` must return a tensor with one value for each token")
        loss = importance * loss
        observed["clipped"] = (ratio < 1 - low) | (ratio > 1 + high)
        if self.reference:
            observed["kl"] = kl_estimate(logprobs, logprobs.new_tensor(self.reference[index]))
            loss = loss + options.kl_coef * observed["kl"]
        if options.entropy_coef:
            loss = loss - options.entropy_coef * entropies
        for name, values in observed.items():
            self._sums[name] += values.detach().sum().item()
            self._tokens[name] += len(values)
        return loss.sum() * self._weights[index]

    def gradients(self, logprobs: Sequence[Sequence[float]]) -> tuple[float, list[list[float]]]:
        if self._options.entropy_coef:
            raise UsageError("entropy_coef needs a learner that takes tensors: use engine=torch")
        return super().gradients(logprobs)

    def means(self) -> dict[str, float]:
        return {name: total / self._tokens[name] for name, total in self._sums.items()}
