"""DPO, online: each group's better rollouts are preferred to its worse ones."""

import torch

from agl.plugin import are_equal, why_incomparable
from agl_algorithm_rl._batch import Batch, Groups
from agl_algorithm_rl._engines import gradient_step
from agl_algorithm_rl._loop import Loop
from agl_algorithm_rl._options import DPOOptions, SignalOptions


def preference_loss(gains: torch.Tensor, beta: float) -> torch.Tensor:
    """`gains[pair]` holds the log-ratios to the reference of the better rollout and the worse."""
    return -torch.nn.functional.logsigmoid(beta * (gains[:, 0] - gains[:, 1])).mean()


class DPO(Loop[DPOOptions]):
    Options = DPOOptions

    def signal(self) -> SignalOptions | None:
        return self.options

    async def prepare(self) -> None:
        self._scorer = await self.keep_reference("DPO")

    async def assemble(self, groups: Groups) -> Batch:
        """The batch's rollouts alternate: better, worse."""
        batch = Batch()
        for rivals in batch.rivals(groups, self.run.selects, self.options):
            ranked = sorted(rivals, key=lambda each: -each.total)
            reason = why_incomparable(rivals)
            for better, worse in zip(ranked[: len(ranked) // 2], reversed(ranked), strict=False):
                is_ahead = better.total - worse.total > self.options.min_margin
                is_ahead = is_ahead and not are_equal([better.total, worse.total])
                if is_ahead and better.finished and not reason:
                    batch.take(better, [1.0] * len(better.calls))
                    batch.take(worse, [-1.0] * len(worse.calls))
            batch.leave(rivals, reason or "unpaired")
        return batch

    async def learn(self, batch: Batch) -> dict[str, float]:
        triplets = batch.triplets
        owners = torch.tensor([n for n, calls in enumerate(batch.rollouts) for _ in calls])
        now = await self.engine.logprobs(triplets)
        reference = await self._scorer.logprobs(triplets, reference=True)
        by_call = torch.tensor([sum(a) - sum(b) for a, b in zip(now, reference, strict=True)])
        gains = torch.zeros(len(batch.rollouts)).index_add(0, owners, by_call).requires_grad_()
        pairs = gains.view(-1, 2)
        loss = preference_loss(pairs, self.options.beta)
        # A pair may span two of the engine's passes. By the chain rule, weighting each call's
        # log-probability by the loss's slope gives the loss's own gradient.
        slopes = torch.autograd.grad(loss, gains)[0][owners].tolist()
        entropy = 0.0

        def linearised(index: int, logprobs: torch.Tensor, entropies: torch.Tensor) -> torch.Tensor:
            nonlocal entropy
            entropy += entropies.detach().sum().item()
            return slopes[index] * logprobs.sum()

        metrics = await gradient_step(self.engine, triplets, linearised)
        return metrics | {
            "loss": loss.item(),
            "entropy": entropy / sum(map(len, now)),
            "pair_accuracy": (pairs[:, 0] > pairs[:, 1]).float().mean().item(),
        }
