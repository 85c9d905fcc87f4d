"""Measures how far a step moved the policy."""

import itertools
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

import torch

from agl.plugin import Learner, Triplet
from agl_algorithm_rl._batch import Batch
from agl_algorithm_rl._policy_loss import kl_estimate

_GROUPS = 4  # each costs a pass over its prompt
_SURE, _UNSURE = 0.9, 0.5


@dataclass(frozen=True)
class StepSize:
    kl: float
    """In nats a token."""
    broken: float
    """The share of the favoured replies in which a token that was nearly certain no longer is.

    Such tokens are a reply's format, as in a tool call.
    """


async def measure(learner: Learner, batch: Batch, most_calls: int) -> StepSize | None:
    """Call it after the step. It compares with the sampler only if the learner left no scores."""
    if not (probe := _probe(batch, most_calls)):
        return None
    scores = await learner.logprobs([call for call, _ in probe])
    before = [torch.tensor(batch.scored.get(id(call), call.logprobs)) for call, _ in probe]
    after = list(map(torch.tensor, scores))
    # Bounded, since one rare token that became likely would swamp the mean.
    kl = kl_estimate(torch.cat(before), torch.cat(after)).clamp(max=20).mean().item()
    lost = [
        bool(((old.exp() > _SURE) & (new.exp() < _UNSURE)).any())
        for (_, advantage), old, new in zip(probe, before, after, strict=True)
        if advantage > 0
    ]
    return StepSize(kl, fmean(lost) if len(lost) > 1 else 0.0)


def _probe(batch: Batch, most_calls: int) -> list[tuple[Triplet, float]]:
    """Calls from each of a few groups in turn, with their advantages. The freshest come first."""
    groups = defaultdict[int, list[tuple[Triplet, float]]](list)
    for (group, _), calls in zip(batch.sources, batch.rollouts, strict=False):
        for call, advantage in calls:
            if id(call) in batch.scored or (call.logprobs and not batch.scored):
                mean = fmean(advantage or [0]) if isinstance(advantage, list) else advantage
                groups[group].append((call, mean))
    freshest = sorted(groups.values(), key=lambda own: -own[0][0].policy_version)[:_GROUPS]
    in_turn = itertools.chain.from_iterable(itertools.zip_longest(*freshest))
    return list(itertools.islice(filter(None, in_turn), most_calls))
