"""The supervised step: make these replies likelier."""

import dataclasses
from collections.abc import Sequence

from agl.plugin import Learner, Triplet
from agl_algorithm_rl._tensor_loss import WeightedLogprobs


async def sft_update(
    learner: Learner, calls: Sequence[Triplet], rate_factor: float = 1.0
) -> dict[str, float]:
    triplets = [dataclasses.replace(call, temperature=1.0) for call in calls]
    tokens = sum(len(call.response_ids) for call in triplets)
    loss = WeightedLogprobs([-1 / tokens] * len(triplets))
    metrics = await learner.step(triplets, loss, rate_factor=rate_factor)
    return metrics | {"entropy": loss.mean_entropy()}
