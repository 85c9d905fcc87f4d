"""DPO, online: each group's better rollouts are preferred to its worse ones."""

import torch

from agl.plugin import are_equal, skip_reason
from agl_algorithm_rl._batch import Batch, Groups
from agl_algorithm_rl._loop import Loop
from agl_algorithm_rl._options import DPOOptions, RefillOptions
from agl_algorithm_rl._tensor_loss import WeightedLogprobs


def preference_loss(gains: torch.Tensor, beta: float) -> torch.Tensor:
    """`gains[pair]` holds the log-ratios to the reference of the better rollout and the worse."""
    return -torch.nn.functional.logsigmoid(beta * (gains[:, 0] - gains[:, 1])).mean()


class DPO(Loop[DPOOptions]):
    Options = DPOOptions

    def refill_options(self) -> RefillOptions | None:
        return self.options

    async def prepare(self) -> None:
        await self.keep_reference()

    async def assemble(self, groups: Groups) -> Batch:
        """The batch's rollouts alternate: better, worse."""
        batch = Batch()
        for subgroup in batch.subgroups(groups, self.run.selects, self.options):
            ranked = sorted(subgroup, key=lambda each: -each.total)
            reason = skip_reason(subgroup)
            for better, worse in zip(ranked[: len(ranked) // 2], reversed(ranked), strict=False):
                is_ahead = better.total - worse.total > self.options.min_margin
                is_ahead = is_ahead and not are_equal([better.total, worse.total])
                if is_ahead and better.finished and not reason:
                    batch.add(better, [1.0] * len(better.calls))
                    batch.add(worse, [-1.0] * len(worse.calls))
            batch.drop(subgroup, reason or "unpaired")
        return batch

    async def update(self, batch: Batch, rate_factor: float) -> dict[str, float]:
        triplets = batch.triplets
        owners = torch.tensor([n for n, calls in enumerate(batch.rollouts) for _ in calls])
        now = await self.learner.logprobs(triplets)
        batch.scored = dict(zip(map(id, triplets), now, strict=True))
        reference = await self.learner.logprobs(triplets, reference=True)
        by_call = torch.tensor([sum(a) - sum(b) for a, b in zip(now, reference, strict=True)])
        gains = torch.zeros(len(batch.rollouts)).index_add(0, owners, by_call).requires_grad_()
        pairs = gains.view(-1, 2)
        loss = preference_loss(pairs, self.options.beta)
        # A pair may span two of the learner's micro-batches. By the chain rule, weighting each
        # call's log-probability by the loss's slope gives the loss's own gradient.
        weighted = WeightedLogprobs(torch.autograd.grad(loss, gains)[0][owners].tolist())
        metrics = await self.learner.step(triplets, weighted, rate_factor=rate_factor)
        return metrics | {
            "loss": loss.item(),
            "entropy": weighted.mean_entropy(),
            "pair_accuracy": (pairs[:, 0] > pairs[:, 1]).float().mean().item(),
        }
