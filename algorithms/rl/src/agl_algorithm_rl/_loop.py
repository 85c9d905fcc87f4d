"""The training loop that all four algorithms share: sample, score, step, validate, save."""

import abc
import asyncio
import copy
import itertools
import logging
import time
from collections import Counter
from collections.abc import Coroutine, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, Generic, TypeVar, cast

import torch

from agl import AGLError, UsageError
from agl.plugin import Resource, Run, TrainableEngine, Triplet, capabilities
from agl_algorithm_rl._batch import Batch, Groups
from agl_algorithm_rl._engines import needing
from agl_algorithm_rl._imitation import imitate
from agl_algorithm_rl._loss import kl_estimate
from agl_algorithm_rl._options import LoopOptions, SignalOptions
from agl_algorithm_rl._position import Position
from agl_algorithm_rl._reference import References
from agl_algorithm_rl._schedule import reference_steps, staged_rate_factor
from agl_algorithm_rl._supply import Supply

logger = logging.getLogger("agl")
Settings = TypeVar("Settings", bound=LoopOptions)

_CRASHES = {"agent_error", "timeout", "process_died", "reward_failed"}
_CRASHES_OF_A_BUG = 100  # fewer, with none that finished, may be a hard task's bad luck
_ADVICE = {
    "equal_rewards": "Every rollout of a task gets the same reward: give partial credit, mix in "
    "easier or harder tasks, or raise group_size or temperature.",
    "no_calls": "No call reaches the model: build the client from the agent's `llm` parameter, or "
    "give it no base URL.",
    "no_matching_calls": "The agents that --agent-match selects are seldom called: widen it.",
    "context_length_exceeded": "Shorten the prompts, or choose a model with a longer context.",
    "call_limit_exceeded": "No rollout ends within max_calls: raise it, or start with SFT.",
    "not_best": "No rollout reaches min_reward: lower it, or learn from a teacher.",
    "unpaired": "No two rollouts differ by more than min_margin: lower it.",
    "reference_failed": "The references do not earn success_reward: mend them, or lower it.",
    "awaiting_review": "Score the waiting rollouts in `agl ui`, or lower the human part's share.",
}


async def _to_its_end(work: Coroutine[Any, Any, None]) -> None:
    """If the run is stopped meanwhile, that takes effect once this work is done."""
    task = asyncio.create_task(work)
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        await task
        raise


class Loop(abc.ABC, Generic[Settings]):
    needs = "gradients"
    takes_reviews = True
    reference_share = 1 / 3
    """Of the steps, unless `reference_steps` is set."""
    run: Run
    engine: TrainableEngine
    position: Position

    def __init__(self, options: Settings) -> None:
        self.options = options
        self._references = References(options.reference) if options.reference else None
        self._keeper: capabilities.KeepsReference | None = None
        self._unsaved: dict[str, Any] | None = None
        """The state after the last step, while that has no checkpoint and its weights stand."""

    async def train(self, run: Run) -> None:
        self.run, self.engine = run, cast(TrainableEngine, run.engine)
        if self.options.warmup_steps or self.options.lr_schedule != "constant":
            needing(self.engine, capabilities.ScalesLearningRate, "a learning rate that changes")
        await self.prepare()
        saved = run.checkpoints.steps()
        position = Position.restored(run.checkpoints.state(saved[-1])) if saved else Position()
        self.position = position
        self._supply = Supply(run, position, self.options, self.signal())
        position.reference_steps = reference_steps(
            self.options, position, run.steps, self.reference_share
        )
        if saved:
            if self._keeper and 0 < position.reference_steps <= position.step:
                await self.load(run.checkpoints.folder(position.reference_steps))
                await self._keeper.keep_reference()
            await self.load(run.checkpoints.folder(position.step))
            await run.publish(Resource("llm", "model", run.model, position.step))
        else:
            # Before any checkpoint, so that a run which fails here can be started in another way.
            await run.report(0, await run.validate(0) if run.val_tasks else {})
            await self._save(self._state())
        try:
            await self._validate_if_due()  # after a resume, if the run stopped in it
            while position.step < run.steps and not self._out_of_patience():
                position.step += 1
                await self._step()
            await self._supply.finish()
        except BaseException:
            await self._supply.cancel()
            await self._save_on_stopping()
            raise
        if position.step < run.steps:
            logger.info("Stopped early: no gain in %d validations.", run.validations_since_best)

    async def _step(self) -> None:
        position, started = self.position, time.monotonic()
        if position.step <= position.reference_steps:
            batch = await self._reference_batch()
            metrics = {"reference_success": len(batch.rollouts) / max(len(batch.verdicts), 1)}
        else:
            batch = await self.next_batch()
            metrics = self._supply.metrics() | {"wasted_tokens": batch.wasted_tokens}
        metrics |= {"trained": len(batch.rollouts), "rollout_seconds": time.monotonic() - started}
        # Half an update cannot be saved. If earlier steps depend on it, a stop waits for its end.
        training = self._train_on(batch, metrics)
        await (_to_its_end(training) if self._unsaved else training)
        reason = None if batch.rollouts else self._why_to_stop(batch)
        await self._validate_if_due(last=bool(reason))
        if reason:
            raise AGLError(reason)

    async def _train_on(self, batch: Batch, metrics: dict[str, float]) -> None:
        run, position = self.run, self.position
        imitating, self._unsaved = position.step <= position.reference_steps, None
        if batch.rollouts:
            position.idle_steps, started, version = 0, time.monotonic(), self.engine.version()
            if isinstance(self.engine, capabilities.ScalesLearningRate):
                metrics["rate_factor"] = staged_rate_factor(self.options, position, run.steps)
                self.engine.scale_learning_rate(metrics["rate_factor"])
            if imitating:
                metrics["reference_loss"] = (await imitate(self.engine, batch.triplets))["loss"]
            else:
                metrics |= await self.learn(batch) | await self._movement(batch.triplets, version)
            metrics["trained_tokens"] = sum(len(call.response_ids) for call in batch.triplets)
            metrics["update_seconds"] = time.monotonic() - started
            await run.publish(Resource("llm", "model", run.model, position.step))
        if self._keeper and position.step == position.reference_steps:
            await self._keeper.keep_reference()  # else the KL term would undo the stage
        credit = [
            (call, fmean(advantage) if isinstance(advantage, list) else advantage)
            for calls in batch.rollouts
            for call, advantage in calls
        ]
        await run.account(position.step, batch.verdicts, credit)
        position.idle_steps += not batch.rollouts
        await run.report(position.step, metrics)
        self._unsaved = self._state()
        if position.step % self.options.save_every == 0:
            await self._save(self._unsaved)

    async def _reference_batch(self) -> Batch:
        run, options, references = self.run, self.options, self._references
        assert references
        size = len(run.train_tasks)
        drawn = (self.position.draw(1, size, run.seed, options.neighbours) for _ in range(size))
        known = filter(references.replies, (run.train_tasks[index] for (index,) in drawn))
        tasks = itertools.islice(known, options.reference_tasks)
        return await references.batch(run, self.position.step, enumerate(tasks))

    async def _movement(self, triplets: list[Triplet], version: int) -> dict[str, float]:
        """How far the step moved the policy, on a few of the calls that it sampled just before."""
        if not (sampled := [each for each in triplets if each.logprobs]):
            return {}
        metrics = {"staleness": fmean(version - each.policy_version for each in sampled)}
        sampled.sort(key=lambda each: -each.policy_version)
        if probe := sampled[: self.options.kl_probe]:
            before = [value for each in probe for value in each.logprobs]
            after = [value for each in await self.engine.logprobs(probe) for value in each]
            # Bounded, since one rare token that became likely would swamp the mean.
            moved = kl_estimate(torch.tensor(before), torch.tensor(after)).clamp(max=20)
            metrics["step_kl"] = moved.mean().item()
        return metrics

    def _why_to_stop(self, batch: Batch) -> str | None:
        """After a step that had nothing to learn from. None if the run should go on."""
        position, counts = self.position, Counter(batch.verdicts.values())
        listed = ", ".join(f"{n} {why}" for why, n in counts.most_common())
        logger.warning("Step %d is skipped: nothing to learn from (%s).", position.step, listed)
        never_trained = position.idle_steps == position.step
        # A short run whose agent never got as far as a comparison must not end as a success.
        is_last = position.step == self.run.steps and "equal_rewards" not in counts
        is_bug = counts.keys() <= _CRASHES and counts.total() * position.step >= _CRASHES_OF_A_BUG
        if not (
            (never_trained and (is_last or is_bug))
            or position.idle_steps >= self.options.max_idle_steps
        ):
            return None
        advice = _ADVICE.get(
            str(counts.most_common(1)[0][0]), "The warnings above give the errors."
        )
        return (
            f"{position.idle_steps} steps in a row had nothing to learn from ({listed}). {advice}"
        )

    async def _validate_if_due(self, *, last: bool = False) -> None:
        run, position, step = self.run, self.position, self.position.step
        last = last or step in (run.steps, position.reference_steps)
        is_due = run.val_tasks and (last or step % self.options.val_every == 0)
        if self._unsaved and (is_due or last):
            await self._save(self._unsaved)
        if is_due and step not in run.validated_steps:
            await run.report(step, await run.validate(step))
            run.checkpoints.keep_only({step, position.reference_steps or step})

    def _state(self) -> dict[str, Any]:
        return {name: copy.copy(value) for name, value in vars(self.position).items()} | {
            "unfinished": self._supply.unfinished()
        }

    async def _save(self, state: dict[str, Any]) -> None:
        checkpoints, step, self._unsaved = self.run.checkpoints, state["step"], None

        async def write() -> None:
            with checkpoints.writing(step, state) as folder:
                await self.save(folder)
            checkpoints.keep_only({step, self.position.reference_steps or step})

        await _to_its_end(write())

    async def _save_on_stopping(self) -> None:
        try:
            if self._unsaved:
                await self._save(self._unsaved)
        except AGLError as error:  # it must not hide why the run stopped
            logger.warning("%s", error)

    def _out_of_patience(self) -> bool:
        patience = self.options.patience
        return patience is not None and self.run.validations_since_best >= patience

    # What each method fills in.

    @abc.abstractmethod
    async def assemble(self, groups: Groups) -> Batch: ...

    @abc.abstractmethod
    async def learn(self, batch: Batch) -> dict[str, float]: ...

    async def prepare(self) -> None:
        """Runs on the weights that the run started from, before any checkpoint is loaded."""

    def signal(self) -> SignalOptions | None:
        """How to look for groups whose rewards differ, if others teach it nothing."""
        return None

    async def next_batch(self) -> Batch:
        return await self.assemble([*await self._supply.take(), *await self.run.reviewed()])

    async def save(self, folder: Path) -> None:
        await self.engine.save(folder)

    async def load(self, folder: Path) -> None:
        await self.engine.load(folder)

    def check(self, train_tasks: Sequence[Any], val_tasks: Sequence[Any]) -> None:
        if self.options.patience and not val_tasks:
            raise UsageError("patience stops on the validation score: pass --val")
        if self._references:
            self._references.check(train_tasks)

    async def keep_reference(self, purpose: str) -> capabilities.KeepsReference:
        keeper = self._keeper = needing(self.engine, capabilities.KeepsReference, purpose)
        await keeper.keep_reference()
        return keeper
