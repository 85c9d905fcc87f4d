"""GRPO's loss: a clipped ratio against the sampler, with optional KL and entropy terms."""

from collections import defaultdict
from collections.abc import Sequence

import torch

from agl_algorithm_rl._advantages import Credited
from agl_algorithm_rl._options import GRPOOptions


def clipped_surrogate(
    ratio: torch.Tensor, advantage: float, low: float, high: float
) -> torch.Tensor:
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)


def kl_estimate(logprobs: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
    """The k3 estimator: never negative, and unbiased for tokens drawn from the policy."""
    gap = (reference - logprobs).clamp(-20, 20)
    return gap.exp() - gap - 1


def token_weights(lengths: Sequence[int], options: GRPOOptions) -> list[float]:
    """What one token counts for, in each of the rollouts with these numbers of response tokens."""
    if options.loss_average == "rollout":
        return [1 / (len(lengths) * length) for length in lengths]
    if options.loss_average == "constant":
        return [1 / (len(lengths) * options.loss_constant)] * len(lengths)
    return [1 / sum(lengths)] * len(lengths)


class PolicyLoss:
    """The loss of one update, call by call, with its statistics."""

    def __init__(self, rollouts: Sequence[Credited], options: GRPOOptions) -> None:
        lengths = [sum(len(call.response_ids) for call, _ in calls) for calls in rollouts]
        weights = token_weights(lengths, options)
        self.triplets = [call for calls in rollouts for call, _ in calls]
        self.reference: list[list[float]] | None = None
        self._advantages = [advantage for calls in rollouts for _, advantage in calls]
        self._weights = [w for calls, w in zip(rollouts, weights, strict=True) for _ in calls]
        self._options = options
        self._tokens = sum(lengths)
        self._sums: dict[str, float] = defaultdict(float)

    def __call__(self, index: int, logprobs: torch.Tensor, entropy: torch.Tensor) -> torch.Tensor:
        options = self._options
        low, high = options.clip, options.clip_high or options.clip
        gap = logprobs - logprobs.new_tensor(self.triplets[index].logprobs)
        ratio = gap.exp()
        loss = clipped_surrogate(ratio, self._advantages[index], low, high)
        observed = {
            "entropy": entropy,
            "logprob_gap": gap.abs(),
            "clipped": (ratio < 1 - low) | (ratio > 1 + high),
        }
        if self.reference:
            observed["kl"] = kl_estimate(logprobs, logprobs.new_tensor(self.reference[index]))
            loss = loss + options.kl_coef * observed["kl"]
        if options.entropy_coef:
            loss = loss - options.entropy_coef * entropy
        for name, values in observed.items():
            self._sums[name] += values.detach().sum().item()
        return loss.sum() * self._weights[index]

    def means(self) -> dict[str, float]:
        return {name: total / self._tokens for name, total in self._sums.items()}
