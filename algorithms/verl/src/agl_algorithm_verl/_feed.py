"""Answers verl's trainer: runs the rollouts that it asks for, and records what it did with them."""

import asyncio
import json
import logging
import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transfer_queue

from agl import AGLError, UsageError
from agl.plugin import Resource, Run
from agl_algorithm_verl import _checkpoints, _gap, _queue
from agl_algorithm_verl._engine import VerlEngine
from agl_algorithm_verl._mailbox import Asked, Chosen, Ready
from agl_algorithm_verl._options import VerlOptions
from agl_algorithm_verl._rows import arrange, filler

logger = logging.getLogger("agl")

# The names that AGL's own algorithms, and so its diagnoses and charts, use.
_NAMES = {"actor/entropy": "entropy", "actor/grad_norm": "grad_norm", "actor/pg_loss": "loss"}
_NAMES |= {"actor/kl_loss": "kl", "critic/vf_loss": "value_loss"}


@dataclass(frozen=True)
class _Queued:
    step: int
    verdicts: dict[str, str | None]


class Feed:
    def __init__(self, run: Run, engine: VerlEngine, options: VerlOptions, config: Any) -> None:
        self._run = run
        self._engine = engine
        self._options = options
        self._config = config
        self._scratch = Path(config.trainer.default_local_dir)
        self._mode = config.trainer.v1.trainer_mode
        self._work: set[asyncio.Future[Any]] = set()
        self._queued: dict[str, _Queued] = {}
        self._validations: dict[int, dict[str, float]] = {}
        self._checked: set[int] = set()
        self._groups = 0
        self._fruitless: Counter[str | None] = Counter()
        """The verdicts since a group last had something to learn from."""
        self._logged_bytes = 0
        self._bypassed = (config.algorithm.rollout_correction or {}).get("bypass_mode")
        if self._bypassed:
            logger.warning("In bypass_mode verl scores no token again, so max_logprob_gap is off.")

    async def serve(self, mailbox: Any, trainer: asyncio.Future[None]) -> None:
        listening = asyncio.create_task(self._listen(mailbox))
        try:
            while not trainer.done():
                waiting = [trainer, listening, *self._work]
                done, _ = await asyncio.wait(waiting, timeout=1, return_when="FIRST_COMPLETED")
                self._work -= done
                for each in done - {trainer}:
                    each.result()
        finally:
            for each in (listening, *self._work):
                each.cancel()
            await asyncio.gather(listening, *self._work, return_exceptions=True)
        await self._record_steps()
        await self._drop(list(self._queued), "unused")
        trainer.result()

    async def _listen(self, mailbox: Any) -> None:
        while True:
            letter = await mailbox.receive.remote()
            await self._record_steps()
            if isinstance(letter, Ready):
                self._engine.servers.client = letter.sampler
                await asyncio.to_thread(transfer_queue.init)
            elif isinstance(letter, Chosen):
                await self._chosen(letter)
            else:
                self._engine.servers.resume()
                self._begin(letter)
            await mailbox.answer.remote()

    def _begin(self, asked: Asked) -> None:
        for uid, index in asked.tasks.items():
            if asked.validation:
                work = self._validate(asked.step, uid)
            else:
                work = self._roll_out(asked.step, uid, {self._groups: self._run.train_tasks[index]})
                self._groups += 1
            self._work.add(asyncio.create_task(work))

    async def _validate(self, step: int, uid: str) -> None:
        """verl sees a validation as one row, whose reward is the mean."""
        metrics = self._validations[step] = await self._run.validate(step)
        await _queue.put("val", uid, step, [[filler(metrics["val_reward"], counts=True)]])

    async def _roll_out(self, step: int, uid: str, task: dict[int, Any]) -> None:
        run, options, algorithm = self._run, self._options, self._config.algorithm
        (group,) = await run.collect(step, task, options.group_size, options.temperature)
        by_token = algorithm.adv_estimator == "gae"
        rows, verdicts = arrange(group, run.selects, options, by_token=by_token)
        calls = [call for each in group for call in each.triplets if run.selects(call)]
        if any(call.schema is not None for call in calls):
            raise UsageError(
                "verl cannot train on a reply that was held to a JSON schema or a forced tool "
                "call, since it scores the reply without that constraint: use --algorithm grpo "
                "(with --set engine=vllm for speed), or leave that agent out with --agent-match"
            )
        self._note_progress(verdicts)
        if "equal_rewards" in verdicts.values() and not algorithm.filter_groups.enable:
            rows = [[filler()]]
        if rows:
            self._queued[uid] = _Queued(step, verdicts)
        else:
            await run.account(step, verdicts)
        await _queue.put("train", uid, step, rows)

    def _note_progress(self, verdicts: dict[str, str | None]) -> None:
        options = self._options
        self._fruitless.update(verdicts.values())
        if None in self._fruitless:
            self._fruitless.clear()
        step_size = self._config.data.train_batch_size * options.group_size
        if self._fruitless.total() >= options.max_idle_steps * step_size:
            reasons = ", ".join(f"{n} {why}" for why, n in self._fruitless.most_common())
            raise AGLError(
                f"{options.max_idle_steps} steps' rollouts in a row had nothing to learn from "
                f"({reasons}): give partial credit, or mend the errors in the warnings above"
            )

    async def _chosen(self, chosen: Chosen) -> None:
        if self._mode != "separate_async":  # its samplers are about to sleep
            await self._engine.servers.pause()
        # After a resume, verl may choose rows that an earlier process queued.
        groups = [self._queued.pop(uid) for uid in chosen.uids if uid in self._queued]
        await self._run.account(chosen.step, {k: v for g in groups for k, v in g.verdicts.items()})
        if self._mode == "sync":
            self._checked.add(chosen.step)
        sampler = self._config.trainer.v1.sampler
        if sampler.max_off_policy_strategy == "drop" and sampler.max_off_policy_threshold:
            oldest = chosen.step + 1 - sampler.max_off_policy_threshold
            await self._drop([uid for uid, g in self._queued.items() if g.step < oldest], "stale")

    async def _drop(self, uids: list[str], reason: str) -> None:
        for group in map(self._queued.pop, uids):
            await self._run.account(group.step, {k: v or reason for k, v in group.verdicts.items()})

    async def _record_steps(self) -> None:
        """verl logs a step once it has trained, saved and validated."""
        if not (path := self._scratch / "metrics.jsonl").exists():
            return
        with path.open("rb") as log:
            log.seek(self._logged_bytes)
            lines = [line for line in log if line.endswith(b"\n")]
        self._logged_bytes += sum(map(len, lines))
        for entry in map(json.loads, lines):
            step, logged = entry["step"], entry["data"]
            metrics = {
                _NAMES.get(name, f"verl/{name}"): value
                for name, value in logged.items()
                if isinstance(value, int | float) and math.isfinite(value)
            }
            if step in self._checked and not self._bypassed:
                metrics["logprob_gap"] = _gap.checked(logged, step, self._options.max_logprob_gap)
            metrics |= self._validations.pop(step, {})
            await self._run.report(step, metrics)
            saved = (self._run.checkpoints, self._scratch, step, self._engine.chat.base)
            await asyncio.to_thread(_checkpoints.adopt, *saved)
            await self._run.publish(Resource("llm", "model", self._run.model, step))
