"""What the algorithms ask of an engine beyond its protocol."""

from collections.abc import Sequence
from typing import TypeVar

import torch

from agl import UsageError
from agl.plugin import TokenLoss, TrainableEngine, Triplet, capabilities

Capability = TypeVar("Capability")


def needing(engine: object, capability: type[Capability], purpose: str) -> Capability:
    if not isinstance(engine, capability):
        raise UsageError(
            f"{purpose} needs an engine with the capability {capability.__name__}, which "
            f"{type(engine).__name__} lacks: use engine=torch"
        )
    return engine


async def gradient_step(
    engine: TrainableEngine, triplets: Sequence[Triplet], loss: TokenLoss
) -> dict[str, float]:
    """One step on the sum of the triplets' losses.

    For an engine that takes no tensors, the loss is differentiated here. The sampled tokens'
    surprise then stands for their entropy, which it equals on average.
    """
    if isinstance(engine, capabilities.TakesLosses):
        return await engine.update(triplets, loss)
    scores = [torch.tensor(each, requires_grad=True) for each in await engine.logprobs(triplets)]
    total = torch.stack(
        [loss(index, each, -each.detach()) for index, each in enumerate(scores)]
    ).sum()
    gradients = [each.tolist() for each in torch.autograd.grad(total, scores)]
    stepping = needing(engine, capabilities.TakesGradients, "training")
    return await stepping.apply_gradients(triplets, gradients) | {"loss": total.item()}
