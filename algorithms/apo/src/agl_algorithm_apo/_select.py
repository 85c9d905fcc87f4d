"""`--algorithm select`: the cheapest of several models that reaches a score."""

import logging
import random
from collections.abc import Sequence
from statistics import fmean
from typing import Any, ClassVar

from agl import AGLError, UsageError
from agl.plugin import Resource, Run, Standing, Trajectory, reaches, return_of
from agl_algorithm_apo._options import SelectOptions

logger = logging.getLogger("agl")


class Select:
    Options = SelectOptions
    needs = "text"
    conformance = "agl_algorithm_apo._conformance"
    follows_steps = False
    unsupported: ClassVar = {"steps": "it takes one step for each model"}

    def __init__(self, options: SelectOptions) -> None:
        self._options = options

    def check(self, train_tasks: Sequence[Any], val_tasks: Sequence[Any]) -> None:
        if not self._options.models or self._options.target is None:
            raise UsageError(
                "select needs the models to try beside --model, and a score: set models and target"
            )

    async def train(self, run: Run) -> None:
        options, saved = self._options, run.checkpoints.steps()
        models = list(dict.fromkeys([run.model, *options.models]))
        if unknown := set(options.prices) - set(models):
            raise UsageError(f"prices names {min(unknown)!r}, which is not among the models")
        run.steps, count = len(models), len(run.train_tasks)
        drawn = random.Random(run.seed).sample(range(count), min(count, options.race_tasks))
        tasks = {index: run.train_tasks[index] for index in drawn}
        # For each model that was tried, its returns and its cost for a task.
        results: dict[str, Any] = run.checkpoints.state(saved[-1])["results"] if saved else {}
        if not saved:
            await run.report(0, await run.validate(0) if run.val_tasks else {})
        for step, model in list(enumerate(models, 1))[len(results) :]:
            async with run.answering_with(Resource("llm", "model", model, step)):
                groups = await run.collect(step, tasks, 1, options.temperature)
            ended = [each for (each,) in groups]
            await run.account(step, {each.rollout.id: each.rollout.reason for each in ended})
            # A task that a model fails at must not drop out of its mean.
            cost = fmean(self._cost(model, each) for each in ended)
            results[model] = [return_of(each.rollout) for each in ended], cost
            score = _scores(results)[model]
            logger.info("%s scores %.3f, at $%.6f a task", model, score, cost)
            metrics, chosen = {"score": score, "cost_per_task": cost}, run.model
            if step == len(models):
                chosen = self._cheapest(results)
                if run.val_tasks:
                    async with run.answering_with(Resource("llm", "model", chosen, step + 1)):
                        metrics |= await run.validate(step)
            await run.report(step, metrics)
            with run.checkpoints.writing(step, {"results": results}, model=chosen):
                pass
            run.checkpoints.keep_only({step})

    def _cost(self, model: str, trajectory: Trajectory) -> float:
        if (price := self._options.prices.get(model)) is not None:
            calls = [call.attributes for call in trajectory.calls]
            return sum(c["prompt_tokens"] + c["completion_tokens"] for c in calls) * price / 1e6
        if (cost := trajectory.cost) is None:
            raise UsageError(f"{model} has no known price: give dollars a million tokens in prices")
        return cost

    def _cheapest(self, results: dict[str, Any]) -> str:
        target, scores = self._options.target or 0.0, _scores(results)
        if good := [model for model, score in scores.items() if reaches(score, target)]:
            return min(good, key=lambda model: results[model][1])
        seen = ", ".join(f"{model} {score:.3f}" for model, score in scores.items())
        raise AGLError(f"no model reaches {target:g} ({seen}): add models, or lower target")


def _scores(results: dict[str, Any]) -> dict[str, float]:
    """Mean returns, with one floor for all failures. An old checkpoint holds only the means."""
    returns = [each if isinstance(each, list) else [each] for each, _ in results.values()]
    return {model: s.mean for model, s in zip(results, Standing.of_each(returns), strict=True)}
