"""`--algorithm verl`: verl's own trainer takes the steps, and AGL gives it the rollouts."""

import asyncio
import importlib
import logging
import math
import shutil
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from agl import AGLError, UsageError
from agl.plugin import EngineSpec, Run, find_device
from agl_algorithm_verl import _checkpoints
from agl_algorithm_verl._config import Job, compose
from agl_algorithm_verl._options import VerlOptions

if TYPE_CHECKING:
    from agl_algorithm_verl._engine import VerlEngine

logger = logging.getLogger("agl")


class Verl:
    Options = VerlOptions
    needs = "gradients"
    conformance = "agl_algorithm_verl._conformance"

    def __init__(self, options: VerlOptions) -> None:
        self._options = options

    def check(self, train_tasks: Sequence[Any], val_tasks: Sequence[Any]) -> None:
        if self._options.method == "grpo" and self._options.group_size < 2:
            raise UsageError("GRPO compares the rollouts of a task: set group_size to 2 or more")

    def engine(self, spec: EngineSpec) -> "VerlEngine":
        from agl_algorithm_verl._engine import VerlEngine  # verl takes seconds to import

        self._device = find_device(spec.device).settings("verl")
        self._engine = VerlEngine(spec, self._options)
        if self._engine.chat.adapter:
            raise UsageError(f"{spec.model} is a LoRA adapter: start from what `agl export` makes")
        return self._engine

    async def train(self, run: Run) -> None:
        # Off the loop: it can take a minute, and the runners would be given up for hung.
        await asyncio.to_thread(importlib.import_module, "agl_algorithm_verl._cluster")
        from ray.exceptions import RayError

        from agl_algorithm_verl._cluster import launched
        from agl_algorithm_verl._feed import Feed

        options, size, scratch = self._options, len(run.train_tasks), run.folder.resolve() / "verl"
        if options.epochs:
            run.steps = math.ceil(options.epochs * size / min(options.tasks_per_step, size))
        saved, resume_from = _checkpoints.resume_point(run.checkpoints)
        if saved >= run.steps:
            return
        model = await asyncio.to_thread(self._engine.chat.pinned_base)
        validates = bool(run.val_tasks)
        job = Job(model, run.seed, run.steps, size, validates, scratch, resume_from)
        config = compose(options, self._device, job)
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        logger.info("Starting verl on %s. Its own output is in Ray's logs.", config.trainer.device)
        try:
            with launched(config) as (mailbox, trainer):
                await Feed(run, self._engine, options, config).serve(mailbox, trainer)
        except RayError as error:
            logger.debug("verl failed", exc_info=True)
            cause = str(error).strip().splitlines()[-1]
            where = run.folder / "run.log"
            raise AGLError(f"verl failed: {cause} (the traceback is in {where})") from None
