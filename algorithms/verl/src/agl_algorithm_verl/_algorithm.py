"""`--algorithm verl`: AGL's own loop, whose batches verl's trainer learns from."""

import asyncio
import logging
import math
import shutil
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from agl import UsageError
from agl.plugin import EngineSpec, Run, Trajectory, find_device
from agl_algorithm_rl import Batch, GroupRelative, check_gap, resampled_gap
from agl_algorithm_verl._checkpoints import verls_state
from agl_algorithm_verl._config import Job, compose
from agl_algorithm_verl._options import VerlOptions
from agl_algorithm_verl._rows import rows_of_batch

if TYPE_CHECKING:
    from agl_algorithm_verl._engine import VerlEngine

logger = logging.getLogger("agl")
_GAP_FIX = "check their dtypes"


class Verl(GroupRelative[VerlOptions]):
    Options = VerlOptions
    conformance = "agl_algorithm_verl._conformance"
    saves_start = False
    follows_steps = False

    def check(self, train_tasks: Sequence[Any], val_tasks: Sequence[Any]) -> None:
        super().check(train_tasks, val_tasks)
        if self.options.method == "grpo" and self.options.group_size < 2:
            raise UsageError("GRPO compares the rollouts of a task: set group_size to 2 or more")

    def make_engine(self, spec: EngineSpec) -> "VerlEngine":
        from agl_algorithm_verl._engine import VerlEngine  # verl takes seconds to import

        self._device = find_device(spec.device).settings("verl")
        self._verl = VerlEngine(spec, self.options)
        return self._verl

    async def train(self, run: Run) -> None:
        options, size, scratch = self.options, len(run.train_tasks), run.folder.resolve() / "verl"
        if options.epochs:
            run.steps = math.ceil(options.epochs * size / min(options.tasks_per_step, size))
        saved = max(run.checkpoints.steps(), default=0)
        if saved >= run.steps and (saved in run.validated_steps or not run.val_tasks):
            return
        model = await asyncio.to_thread(self._verl.chat.pinned_base)
        resume_from = verls_state(run.checkpoints.folder(saved))
        pad_id = getattr(self._verl.chat.config.get_text_config(), "pad_token_id", None)
        job = Job(model, run.steps, size, scratch, resume_from, pad_id)
        config = self._config = compose(options, self._device, job)
        self.keeps_equal = config.algorithm.adv_estimator == "gae"
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        logger.info("Starting verl on %s. Its own output is in Ray's logs.", config.trainer.device)
        async with self._verl.cluster.joined(config):
            await self._verl.learner.start()
            await super().train(run)

    async def assemble(self, groups: Sequence[Sequence[Trajectory]]) -> Batch:
        batch = await super().assemble(groups)
        if not self._config.agl.hands_advantages:
            batch.rollouts = [[(call, []) for call, _ in calls] for calls in batch.rollouts]
        return batch

    async def update(self, batch: Batch, rate_factor: float) -> dict[str, float]:
        from agl_algorithm_verl._learner import check_scorable

        check_scorable(batch.triplets)
        learner, limit, metrics = self._verl.learner, self.options.max_logprob_gap, {}
        rows = rows_of_batch(batch, by_token=self.keeps_equal)
        is_stale = all(min(row.versions) < learner.version() for row in rows)
        if is_stale or self._config.agl.bypasses_scoring:
            gap = metrics["logprob_gap"] = await resampled_gap(self._verl, batch.triplets)
            check_gap(gap, limit, _GAP_FIX)
        checked = math.inf if metrics else limit
        metrics |= await learner.update(rows, self.options.temperature, checked)
        check_gap(metrics["logprob_gap"], limit, _GAP_FIX)
        return metrics
