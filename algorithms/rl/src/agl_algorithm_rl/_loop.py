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

from agl import AGLError, UsageError
from agl.plugin import Learner, Resource, Run, TrainableEngine, reaches
from agl_algorithm_rl._batch import Batch, Groups
from agl_algorithm_rl._options import LoopOptions, RefillOptions
from agl_algorithm_rl._reference import References
from agl_algorithm_rl._schedule import reference_steps, replanned, staged_rate_factor
from agl_algorithm_rl._sft_update import sft_update
from agl_algorithm_rl._step_control import StepControl
from agl_algorithm_rl._task_sampler import TaskSampler
from agl_algorithm_rl._trainer_state import TrainerState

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


async def _uninterrupted(work: Coroutine[Any, Any, None]) -> None:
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
    saves_start = True
    """Whether the checkpoint of step 0 holds weights. If not, it names the model."""
    run: Run
    engine: TrainableEngine
    learner: Learner
    state: TrainerState
    control: StepControl

    def __init__(self, options: Settings) -> None:
        self.options = options
        self._references = References(options.reference) if options.reference else None
        self._has_reference = self._has_learnt = False
        self._unsaved: dict[str, Any] | None = None
        """The state after the last finished step, if that step has no checkpoint yet."""

    async def train(self, run: Run) -> None:
        self.run, self.engine = run, cast(TrainableEngine, run.engine)
        self.learner = self.engine.learner
        await self.prepare()
        saved = run.checkpoints.steps()
        stored = {"step": saved[-1], **run.checkpoints.state(saved[-1])} if saved else {}
        state = self.state = TrainerState.restored(stored)
        self._tasks = TaskSampler(run, state, self.options, self.refill_options())
        self.control = StepControl(run, state, self.options)
        state.reference_steps = reference_steps(
            self.options, state, run.steps, self.reference_share
        )
        if saved:
            if self._has_reference and 0 < state.reference_steps <= state.step:
                await self.load(run.checkpoints.folder(state.reference_steps))
                await self.keep_reference()
            await self.load(run.checkpoints.folder(state.step))
            await self.engine.sampler.load(self.learner)
            await run.publish(Resource("llm", "model", run.model, state.step))
        else:
            # Validate before saving: a run with no checkpoint can be restarted with any settings.
            await run.report(0, await run.validate(0) if run.val_tasks else {})
            await self._save(self._snapshot())
        try:
            await self._validate_if_due()  # after a resume, if the run stopped in it
            while state.step < run.steps and not (self._has_learnt or self._out_of_patience()):
                planned, state.step = run.steps, state.step + 1
                await self._step()
                if run.steps != planned:
                    state.reference_steps = replanned(
                        self.options, state, run.steps, self.reference_share
                    )
            await self._tasks.finish()
        except BaseException:
            await self._tasks.cancel()
            await self._save_on_stopping()
            raise
        if self._has_learnt:
            logger.info(
                "Stopped: the policy solves its training tasks. Harder ones would teach more."
            )
        elif state.step < run.steps:
            logger.info("Stopped early: no gain in %d validations.", run.validations_since_best)

    async def _step(self) -> None:
        state, started = self.state, time.monotonic()
        if state.step <= state.reference_steps:
            batch = await self._reference_batch()
            metrics = {"reference_success": len(batch.rollouts) / max(len(batch.verdicts), 1)}
        else:
            batch = await self.next_batch()
            metrics = self._tasks.metrics() | {"wasted_tokens": batch.wasted_tokens}
        metrics |= {"trained": len(batch.rollouts), "rollout_seconds": time.monotonic() - started}
        # Weights cannot be saved in mid-update, so while earlier steps are unsaved, a stop waits.
        training = self._train_on(batch, metrics)
        await (_uninterrupted(training) if self._unsaved else training)
        is_solved = not batch.rollouts and self._is_solved(batch)
        if is_solved:
            logger.info("Step %d has nothing to teach: every rollout succeeded.", state.step)
            self._has_learnt = state.idle_steps >= self.options.max_idle_steps
        reason = None if batch.rollouts or is_solved else self._why_to_stop(batch)
        await self._validate_if_due(last=bool(reason) or self._has_learnt)
        if reason:
            raise AGLError(reason)

    async def _train_on(self, batch: Batch, metrics: dict[str, float]) -> None:
        run, state = self.run, self.state
        imitating, self._unsaved = state.step <= state.reference_steps, None
        if batch.rollouts:
            state.idle_steps, started = 0, time.monotonic()
            rate = staged_rate_factor(self.options, state, run.steps, undoes=self.control.undoes)
            metrics["rate_factor"] = rate
            if imitating:
                imitated = await sft_update(self.learner, batch.triplets, rate)
                metrics["reference_loss"] = imitated["loss"]
            else:
                if sampled := [each.policy_version for each in batch.triplets if each.logprobs]:
                    metrics["staleness"] = self.learner.version() - fmean(sampled)
                metrics |= await self.update(batch, rate * self.control.scale)
                metrics |= await self.control.check(batch, rate, metrics.get("logprob_gap", 0.0))
            await self.engine.sampler.load(self.learner)
            metrics["trained_tokens"] = batch.trained_tokens
            metrics["update_seconds"] = time.monotonic() - started
            self._tasks.note_time(metrics["rollout_seconds"] + metrics["update_seconds"])
            await run.publish(Resource("llm", "model", run.model, state.step))
        if self._has_reference and state.step == state.reference_steps:
            await self.keep_reference()  # else the KL term would undo the supervised steps
        credit = [
            (call, fmean(advantage) if isinstance(advantage, list) else advantage)
            for calls in batch.rollouts
            for call, advantage in calls
            if advantage != []
        ]
        await run.account(state.step, batch.verdicts, credit)
        state.idle_steps += not batch.rollouts
        await run.report(state.step, metrics)
        self._unsaved = self._snapshot()
        if state.step % self.options.save_every == 0:
            await self._save(self._unsaved)

    async def _reference_batch(self) -> Batch:
        run, options, references = self.run, self.options, self._references
        assert references
        size = len(run.train_tasks)
        drawn = (self.state.draw(1, size, run.seed, options.neighbours) for _ in range(size))
        known = filter(references.replies, (run.train_tasks[index] for (index,) in drawn))
        tasks = itertools.islice(known, options.reference_tasks)
        return await references.batch(run, self.state.step, enumerate(tasks))

    def _is_solved(self, batch: Batch) -> bool:
        """A run that never trained has solved nothing: its reward may always pay."""
        are_equal = set(batch.verdicts.values()) == {"equal_rewards"}
        has_trained = self.state.idle_steps < self.state.step
        return are_equal and has_trained and reaches(batch.lowest_return, self.run.success_reward)

    def _why_to_stop(self, batch: Batch) -> str | None:
        """After a step that had nothing to learn from. None if the run should go on."""
        state, counts = self.state, Counter(batch.verdicts.values())
        listed = ", ".join(f"{n} {why}" for why, n in counts.most_common())
        logger.warning("Step %d is skipped: nothing to learn from (%s).", state.step, listed)
        never_trained = state.idle_steps == state.step
        # A short run that never had two rollouts to compare must not end as a success.
        is_last = state.step == self.run.steps and "equal_rewards" not in counts
        is_bug = counts.keys() <= _CRASHES and counts.total() * state.step >= _CRASHES_OF_A_BUG
        if not (
            (never_trained and (is_last or is_bug))
            or state.idle_steps >= self.options.max_idle_steps
        ):
            return None
        advice = _ADVICE.get(
            str(counts.most_common(1)[0][0]), "The warnings above give the errors."
        )
        steps = f"{state.idle_steps} steps in a row" if state.idle_steps > 1 else "The last step"
        return f"{steps} had nothing to learn from ({listed}). {advice}"

    async def _validate_if_due(self, *, last: bool = False) -> None:
        run, state, step = self.run, self.state, self.state.step
        last = last or step in (run.steps, state.reference_steps)
        is_periodic = step % self.options.val_every == 0 and run.can_spare_validation
        is_due = run.val_tasks and (last or is_periodic)
        if self._unsaved and (is_due or last):
            await self._save(self._unsaved)
        if is_due and step not in run.validated_steps:
            await run.report(step, await run.validate(step))
            run.checkpoints.keep_only({step, state.reference_steps or step})

    def _snapshot(self) -> dict[str, Any]:
        return {name: copy.copy(value) for name, value in vars(self.state).items()} | {
            "unfinished": self._tasks.unfinished()
        }

    async def _save(self, state: dict[str, Any]) -> None:
        checkpoints, step, self._unsaved = self.run.checkpoints, state["step"], None

        async def write() -> None:
            has_weights = bool(step) or self.saves_start
            model = None if has_weights else self.run.model
            with checkpoints.writing(step, state, model=model) as folder:
                if has_weights:
                    await self.save(folder)
            checkpoints.keep_only({step, self.state.reference_steps or step})

        await _uninterrupted(write())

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
    async def update(self, batch: Batch, rate_factor: float) -> dict[str, float]: ...

    async def prepare(self) -> None:
        """Runs on the weights that the run started from, before any checkpoint is loaded."""

    def refill_options(self) -> RefillOptions | None:
        """For a method that learns nothing from equal rewards: how to replace such groups."""
        return None

    async def next_batch(self) -> Batch:
        return await self.assemble([*await self._tasks.take(), *await self.run.reviewed()])

    async def save(self, folder: Path) -> None:
        await self.learner.save(folder)

    async def load(self, folder: Path) -> None:
        await self.learner.load(folder)

    def check(self, train_tasks: Sequence[Any], val_tasks: Sequence[Any]) -> None:
        if self.options.patience and not val_tasks:
            raise UsageError("patience stops on the validation score: pass --val")
        if self._references:
            self._references.check(train_tasks)

    async def keep_reference(self) -> None:
        self._has_reference = True
        await self.learner.keep_reference()
