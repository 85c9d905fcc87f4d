"""GRPO: a rollout's advantage is how far it beat the others on its task."""

import math
from collections.abc import Sequence

import torch

from agl import AGLError
from agl.plugin import load_function
from agl_algorithm_rl import _credit
from agl_algorithm_rl._advantages import assemble, group_relative
from agl_algorithm_rl._batch import Batch, Groups
from agl_algorithm_rl._loop import Loop
from agl_algorithm_rl._loss import clipped_surrogate
from agl_algorithm_rl._options import GRPOOptions
from agl_algorithm_rl._updates import improve


class GRPO(Loop[GRPOOptions]):
    """Replace `advantages` or `loss`, in a subclass or by the setting of that name.

    Resuming, validation, overlap and credit for step rewards stay as they are.
    """

    Options = GRPOOptions

    def __init__(self, options: GRPOOptions) -> None:
        super().__init__(options)
        self._own_advantages = load_function(options.advantages) if options.advantages else None
        self._own_loss = load_function(options.loss) if options.loss else None

    def advantages(self, returns: list[float]) -> Sequence[float]:
        """From the returns of one task's rollouts, which are not all equal, to one for each."""
        if self._own_advantages:
            return self._own_advantages(returns)
        return group_relative(returns, scale=self.options.scale_advantages)

    def loss(
        self, logprobs: torch.Tensor, old_logprobs: torch.Tensor, advantages: torch.Tensor
    ) -> torch.Tensor:
        """The loss of each token of one reply. Only `logprobs` has a gradient."""
        if self._own_loss:
            return self._own_loss(logprobs, old_logprobs, advantages)
        return clipped_surrogate((logprobs - old_logprobs).exp(), advantages, *self.options.clips)

    async def prepare(self) -> None:
        self._credit = _credit.choose(self.options)
        if self.options.kl_coef:
            await self.keep_reference("kl_coef")

    async def assemble(self, groups: Groups) -> Batch:
        return assemble(groups, self.run.selects, self.options, self._credit, self._checked)

    async def learn(self, batch: Batch) -> dict[str, float]:
        return await improve(self.engine, batch, self.options, self.loss)

    def _checked(self, returns: list[float]) -> list[float]:
        found = [float(each) for each in self.advantages(list(returns))]
        if len(found) != len(returns) or not all(map(math.isfinite, found)):
            raise AGLError(
                f"`advantages` gave {found} for the returns {returns}: give a number for each"
            )
        return found
