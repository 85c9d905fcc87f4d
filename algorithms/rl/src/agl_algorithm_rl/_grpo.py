"""GRPO: a rollout's advantage is how far it beat the others on its task."""

import functools
import math
from collections.abc import Sequence

import torch

from agl import AGLError
from agl.plugin import load_function
from agl_algorithm_rl import _credit
from agl_algorithm_rl._advantages import ADVANTAGES, assemble
from agl_algorithm_rl._batch import Batch, Groups
from agl_algorithm_rl._loop import Loop
from agl_algorithm_rl._options import GRPOOptions, RefillOptions
from agl_algorithm_rl._policy_loss import LOSSES
from agl_algorithm_rl._policy_update import policy_update
from agl_algorithm_rl._teacher import Teacher


class GRPO(Loop[GRPOOptions]):
    """Replace `advantages` or `loss`, in a subclass or by the setting of that name.

    Resuming, validation, overlap and credit for step rewards stay as they are.
    """

    Options = GRPOOptions

    def __init__(self, options: GRPOOptions) -> None:
        super().__init__(options)
        name = options.advantages or "grpo"
        self._advantages = ADVANTAGES.get(name) or load_function(name)
        name, (low, high) = options.loss or "clipped", options.clips
        self._loss = (
            functools.partial(LOSSES[name], low=low, high=high)
            if name in LOSSES
            else load_function(name)
        )
        self._teacher: Teacher | None = None

    def advantages(self, returns: list[float]) -> Sequence[float]:
        """From the returns of one task's rollouts, which are not all equal, to one for each."""
        return self._advantages(returns)

    def loss(
        self, logprobs: torch.Tensor, old_logprobs: torch.Tensor, advantages: torch.Tensor
    ) -> torch.Tensor:
        """The loss of each token of one reply. Only `logprobs` has a gradient."""
        return self._loss(logprobs, old_logprobs, advantages)

    def refill_options(self) -> RefillOptions | None:
        return None if self.options.teacher else self.options

    async def prepare(self) -> None:
        options = self.options
        self._credit = _credit.choose(options)
        if options.kl_coef:
            await self.keep_reference()
        if options.teacher:
            engine = await self.run.scorer(options.teacher, options.teacher_engine)
            self._teacher = Teacher(options.teacher, engine, self.engine, options.teacher_share)

    async def assemble(self, groups: Groups) -> Batch:
        return assemble(groups, self.run.selects, self.options, self._credit, self._checked)

    async def update(self, batch: Batch, rate_factor: float) -> dict[str, float]:
        metrics = {"teacher_kl": await self._teacher.mix_into(batch)} if self._teacher else {}
        return metrics | await policy_update(
            self.engine, batch, self.options, rate_factor, self.loss
        )

    def _checked(self, returns: list[float]) -> list[float]:
        found = [float(each) for each in self.advantages(list(returns))]
        if len(found) != len(returns) or not all(map(math.isfinite, found)):
            raise AGLError(
                f"`advantages` gave {found} for the returns {returns}: give a number for each"
            )
        return found
