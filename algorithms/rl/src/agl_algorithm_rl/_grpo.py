"""GRPO: group-relative advantages, in a clipped policy loss."""

import functools

import torch

from agl.plugin import load_function
from agl_algorithm_rl._batch import Batch
from agl_algorithm_rl._group_relative import GroupRelative
from agl_algorithm_rl._options import GRPOOptions
from agl_algorithm_rl._policy_loss import LOSSES
from agl_algorithm_rl._policy_update import policy_update
from agl_algorithm_rl._teacher import Teacher


class GRPO(GroupRelative[GRPOOptions]):
    """Replace `advantages` or `loss`, in a subclass or by the setting of that name.

    Resuming, validation, overlap and credit for step rewards stay as they are.
    """

    Options = GRPOOptions

    def __init__(self, options: GRPOOptions) -> None:
        super().__init__(options)
        self.keeps_equal = bool(options.teacher)
        name, (low, high) = options.loss or "clipped", options.clips
        self._loss = (
            functools.partial(LOSSES[name], low=low, high=high)
            if name in LOSSES
            else load_function(name)
        )
        self._teacher: Teacher | None = None

    def loss(
        self, logprobs: torch.Tensor, old_logprobs: torch.Tensor, advantages: torch.Tensor
    ) -> torch.Tensor:
        """The loss of each token of one reply. Only `logprobs` has a gradient."""
        return self._loss(logprobs, old_logprobs, advantages)

    async def prepare(self) -> None:
        options = self.options
        if options.kl_coef:
            await self.keep_reference()
        if options.teacher:
            engine = await self.run.scorer(options.teacher, options.teacher_engine)
            self._teacher = Teacher(options.teacher, engine, self.engine, options.teacher_share)

    async def update(self, batch: Batch, rate_factor: float) -> dict[str, float]:
        metrics = {}
        if self._teacher:
            metrics["teacher_kl"] = await self._teacher.mix_into(batch)
        return metrics | await policy_update(
            self.engine, batch, self.options, rate_factor, self.loss, undoable=self.control.undoes
        )
