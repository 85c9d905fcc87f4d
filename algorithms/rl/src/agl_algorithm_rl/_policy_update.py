"""The gradient steps that GRPO and PPO take on a batch."""

import itertools
from statistics import fmean

from agl.plugin import TrainableEngine
from agl_algorithm_rl._batch import Batch
from agl_algorithm_rl._logprob_gap import check_gap, resampled_gap
from agl_algorithm_rl._options import PolicyOptions
from agl_algorithm_rl._policy_loss import PolicyLoss, Surrogate


async def policy_update(
    engine: TrainableEngine,
    batch: Batch,
    options: PolicyOptions,
    rate_factor: float = 1.0,
    surrogate: Surrogate | None = None,
    *,
    undoable: bool = False,
) -> dict[str, float]:
    learner, count = engine.learner, len(batch.rollouts)
    version, updates = learner.version(), min(options.updates_per_step, count)
    bounds = itertools.pairwise(count * i // updates for i in range(updates + 1))
    losses = [
        PolicyLoss(batch.rollouts[start:end], options, version, surrogate) for start, end in bounds
    ]
    for loss in losses[1:]:
        if any(triplet.policy_version < version for triplet in loss.triplets):
            loss.old_logprobs = await learner.logprobs(loss.triplets)
    results, gap = [], 0.0
    if all(triplet.policy_version < version for triplet in losses[0].triplets):
        check_gap(gap := await resampled_gap(engine, batch.triplets), options.max_logprob_gap)
    for loss in losses:
        if options.kl_coef:
            loss.reference = await learner.logprobs(loss.triplets, reference=True)
        metrics = await learner.step(
            loss.triplets, loss, rate_factor=rate_factor, undoable=undoable
        )
        results.append(metrics | loss.means())
        # Only the first update sees the very weights that sampled.
        check_gap(gap := results[0].get("logprob_gap", gap), options.max_logprob_gap)
    batch.scored = losses[0].scored
    names = results[0].keys() - {"logprob_gap"}
    means = {name: fmean(result[name] for result in results) for name in sorted(names)}
    return means | {"logprob_gap": gap}
