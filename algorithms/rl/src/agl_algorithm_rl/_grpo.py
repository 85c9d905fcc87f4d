"""The training loop: sample, score, step, validate, save."""

import logging
import time
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import cast

from agl import AGLError, UsageError
from agl.plugin import Resource, Run, TrainableEngine, Trajectory
from agl_algorithm_rl._advantages import Batch, assemble
from agl_algorithm_rl._loss import PolicyLoss
from agl_algorithm_rl._options import GRPOOptions
from agl_algorithm_rl._position import Position

logger = logging.getLogger("agl")

_ADVICE = {
    "equal_rewards": "Every rollout of a task gets the same reward: give partial credit, mix in "
    "easier or harder tasks, or raise group_size or temperature.",
    "no_calls": "No call reaches the model: build the client from the agent's `llm` parameter, or "
    "give it no base URL.",
    "no_matching_calls": "The agents that --agent-match selects are seldom called: widen it.",
    "context_length_exceeded": "Shorten the prompts, or choose a model with a longer context.",
}


class GRPO:
    Options = GRPOOptions
    needs = "gradients"

    def __init__(self, options: GRPOOptions) -> None:
        self._options = options

    def check(self, train_tasks: Sequence[object], val_tasks: Sequence[object]) -> None:
        if self._options.patience and not val_tasks:
            raise UsageError("patience stops on the validation score: pass --val")

    async def train(self, run: Run) -> None:
        options, engine = self._options, cast(TrainableEngine, run.engine)
        if options.kl_coef:
            await engine.keep_reference()
        if saved := run.checkpoints.steps():
            position = Position(**run.checkpoints.state(saved[-1]))
            await engine.load(run.checkpoints.folder(position.step))
            await run.publish(Resource("llm", "model", run.model, position.step))
        else:
            position = Position()
            await self._end_step(run, engine, position, {})
        while position.step < run.steps and not self._out_of_patience(position):
            position.step += 1
            metrics = await self._step(run, engine, position)
            await self._end_step(run, engine, position, metrics)
        if position.step < run.steps:
            logger.info(
                "Stopped early: no gain in %d validations.", position.validations_since_best
            )
        if 0 < position.best_step < position.step:
            logger.info("The best validation was at %s", run.checkpoints.folder(position.best_step))

    async def _step(
        self, run: Run, engine: TrainableEngine, position: Position
    ) -> dict[str, float]:
        options, started = self._options, time.monotonic()
        count = min(options.tasks_per_step, len(run.train_tasks))
        tasks = [run.train_tasks[i] for i in position.draw(count, len(run.train_tasks), run.seed)]
        groups = await run.collect(position.step, tasks, options.group_size, options.temperature)
        batch = assemble(groups, run.selects, options)
        metrics = _describe([trajectory for group in groups for trajectory in group])
        metrics |= {"trained": len(batch.rollouts), "rollout_seconds": time.monotonic() - started}
        if batch.rollouts:
            position.idle_steps, started = 0, time.monotonic()
            metrics |= await self._learn(engine, batch)
            metrics["update_seconds"] = time.monotonic() - started
            await run.publish(Resource("llm", "model", run.model, position.step))
        await run.account(batch.verdicts)
        if not batch.rollouts:
            position.idle_steps += 1
            logger.warning("Step %d is skipped: %s.", position.step, _reasons(batch))
            # A short run whose agent never got as far as a comparison must not end as a success.
            never_worked = position.idle_steps == position.step == run.steps
            broken = never_worked and "equal_rewards" not in batch.verdicts.values()
            if broken or position.idle_steps >= options.max_idle_steps:
                await self._end_step(run, engine, position, metrics, last=True)
                raise AGLError(
                    f"{position.idle_steps} steps in a row had {_reasons(batch)}. {_advice(batch)}"
                )
        return metrics

    async def _learn(self, engine: TrainableEngine, batch: Batch) -> dict[str, float]:
        options, results = self._options, []
        updates = min(options.updates_per_step, len(batch.rollouts))
        for update in range(updates):
            start, end = (len(batch.rollouts) * i // updates for i in (update, update + 1))
            loss = PolicyLoss(batch.rollouts[start:end], options)
            if options.kl_coef:
                loss.reference = await engine.logprobs(loss.triplets, reference=True)
            results.append(await engine.update(loss.triplets, loss) | loss.means())
            # Only the first update sees the very weights that sampled.
            if not (gap := results[0]["logprob_gap"]) <= options.max_logprob_gap:
                raise AGLError(
                    f"the trainer and the sampler disagree by {gap:.3f} nats a token, so this step "
                    "was not saved: try precision=float32, or raise max_logprob_gap"
                )
        means = {name: fmean(result[name] for result in results) for name in results[0]}
        tokens = sum(len(call.response_ids) for calls in batch.rollouts for call, _ in calls)
        return means | {"logprob_gap": results[0]["logprob_gap"], "trained_tokens": tokens}

    async def _end_step(
        self,
        run: Run,
        engine: TrainableEngine,
        position: Position,
        metrics: dict[str, float],
        *,
        last: bool = False,
    ) -> None:
        step, last = position.step, last or position.step == run.steps
        validating = run.val_tasks and (last or step % self._options.val_every == 0)
        if validating:
            metrics |= await run.validate(step)
            position.note_validation(metrics["val_reward"])
        await run.report(step, metrics)
        if validating or last or step % self._options.save_every == 0:
            with run.checkpoints.writing(step, vars(position)) as folder:
                await engine.save(folder)
            run.checkpoints.keep_only({step, position.best_step or step})

    def _out_of_patience(self, position: Position) -> bool:
        patience = self._options.patience
        return patience is not None and position.validations_since_best >= patience


def _reasons(batch: Batch) -> str:
    counts = Counter(batch.verdicts.values()).most_common()
    return f"nothing to learn from ({', '.join(f'{n} {reason}' for reason, n in counts)})"


def _advice(batch: Batch) -> str:
    ((commonest, _),) = Counter(batch.verdicts.values()).most_common(1)
    return _ADVICE.get(str(commonest), "The warnings above give the errors.")


def _describe(trajectories: Sequence[Trajectory]) -> dict[str, float]:
    calls = [triplet for trajectory in trajectories for triplet in trajectory.triplets]
    rewards = [each.rollout.reward for each in trajectories if each.rollout.reward is not None]
    metrics: dict[str, float] = {
        "rollouts": len(trajectories),
        "calls": len(calls),
        "response_tokens": sum(len(call.response_ids) for call in calls),
        "truncated": sum(call.truncated for call in calls),
        "later_turns": sum(call.continues is not None for call in calls),
        "exact_turns": sum(call.continues is True for call in calls),
    }
    return metrics | ({"reward": fmean(rewards)} if rewards else {})
