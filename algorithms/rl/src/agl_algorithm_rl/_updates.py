"""The gradient steps that GRPO and PPO take on a batch."""

import itertools
from statistics import fmean

from agl.plugin import TrainableEngine, capabilities
from agl_algorithm_rl._batch import Batch
from agl_algorithm_rl._engines import gradient_step, needing
from agl_algorithm_rl._gap import check_gap, fresh_gap
from agl_algorithm_rl._loss import PolicyLoss, Surrogate
from agl_algorithm_rl._options import PolicyOptions


async def improve(
    engine: TrainableEngine,
    batch: Batch,
    options: PolicyOptions,
    surrogate: Surrogate | None = None,
) -> dict[str, float]:
    if options.entropy_coef:
        needing(engine, capabilities.TakesLosses, "entropy_coef")
    version, count = engine.version(), len(batch.rollouts)
    updates = min(options.updates_per_step, count)
    bounds = itertools.pairwise(count * i // updates for i in range(updates + 1))
    losses = [
        PolicyLoss(batch.rollouts[start:end], options, version, surrogate) for start, end in bounds
    ]
    for loss in losses[1:]:
        if any(triplet.policy_version < version for triplet in loss.triplets):
            loss.at_start = await engine.logprobs(loss.triplets)
    results, gap = [], 0.0
    if all(triplet.policy_version < version for triplet in losses[0].triplets):
        check_gap(gap := await fresh_gap(engine, batch), options.max_logprob_gap)
    for loss in losses:
        if options.kl_coef:
            loss.reference = await needing(engine, capabilities.KeepsReference, "kl_coef").logprobs(
                loss.triplets, reference=True
            )
        results.append(await gradient_step(engine, loss.triplets, loss) | loss.means())
        # Only the first update sees the very weights that sampled.
        check_gap(gap := results[0].get("logprob_gap", gap), options.max_logprob_gap)
    names = results[0].keys() - {"logprob_gap"}
    means = {name: fmean(result[name] for result in results) for name in sorted(names)}
    return means | {"logprob_gap": gap}
