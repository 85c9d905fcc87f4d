"""The supervised step: make these replies likelier."""

import dataclasses
from collections.abc import Sequence

import torch

from agl.plugin import TrainableEngine, Triplet
from agl_algorithm_rl._engines import gradient_step


async def imitate(engine: TrainableEngine, calls: Sequence[Triplet]) -> dict[str, float]:
    triplets = [dataclasses.replace(call, temperature=1.0) for call in calls]
    tokens = sum(len(call.response_ids) for call in triplets)
    # By triplet, since an engine that runs out of memory scores some again.
    sums: dict[int, tuple[float, float]] = {}

    def likelihood(index: int, logprobs: torch.Tensor, entropies: torch.Tensor) -> torch.Tensor:
        sums[index] = -logprobs.detach().sum().item(), entropies.detach().sum().item()
        return -logprobs.sum() / tokens

    metrics = await gradient_step(engine, triplets, likelihood)
    loss, entropy = (sum(each) / tokens for each in zip(*sums.values(), strict=True))
    return metrics | {"loss": loss, "entropy": entropy}
