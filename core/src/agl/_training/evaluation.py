"""`agl eval`: one model's score, or two models' on the same tasks."""

import logging
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from agl._contracts.errors import UsageError
from agl._contracts.rollouts import Rollout, Task
from agl._contracts.trajectories import Trajectory
from agl._reports import leaks
from agl._reports.behaviour import Behaviour, behaviour, usage
from agl._reports.scores import Change, Score, change, gains, score, side_by_side
from agl._storage.lineage import resolve_prompts, trained_on
from agl._training.plan import Plan, Program
from agl._training.resuming import recorded_settings
from agl._training.startup import started

logger = logging.getLogger("agl")


@dataclass(frozen=True)
class Measured(Behaviour, Score):
    cost: float | None
    """Dollars in all, if the model has a price."""


@dataclass(frozen=True)
class Moved:
    """A task whose reward differs between the baseline and the model. Rows count from 1."""

    row: int
    task: Task
    before: float
    after: float


@dataclass(frozen=True)
class EvalResult(Measured):
    baseline: Measured | None = None
    change: Change | None = None
    fixed: list[Moved] = field(default_factory=list)
    broken: list[Moved] = field(default_factory=list)
    leaked: list[int] = field(default_factory=list)
    """The rows that the model's run trained on."""
    error: str | None = None
    """Why the evaluation stopped early."""


async def evaluate(
    plan: Plan, program: Program | None, tasks: list[Task], path: Path, baseline: str | None
) -> EvalResult:
    core = plan.core
    models = [core.model, baseline] if baseline else [core.model]
    engines = [plan.engine(model, training=False) for model in models]
    leaked = leaks.leaked(tasks, {each for model in models for each in trained_on(model)})
    runs: list[list[Rollout]] = []
    sums: list[Counter[str]] = []

    def keep(trajectory: Trajectory) -> Rollout:
        sums[-1].update(usage(trajectory, core.success_reward))
        return trajectory.rollout

    async with started(plan, program, path) as services:
        if leaked:
            logger.warning("%s", leaks.warning(leaked, len(tasks)))
        for engine, model in zip(engines, models, strict=True):
            async with services.session(
                engine, model, resolve_prompts(model), first_version=len(runs)
            ) as session:
                await session.describe(recorded_settings([core]))
                session.progress.begin(0, 0)
                sums.append(Counter())
                # The baseline is step 1, and so draws other random numbers.
                runs.append(await session.measure(tasks, "eval", len(runs), keep))
            if any(each.reward is not None for each in runs[-1]) and not sums[-1]["calls"]:
                logger.warning("No call reached the model, so this score is not the model's.")
        failure = services.recorder.failure
    if isinstance(failure, UsageError):
        raise failure
    values = side_by_side(runs, core)
    measured, *other = (
        Measured(**vars(score(run, each)), **vars(behaviour(used)), cost=used["cost"] or None)
        for run, each, used in zip(runs, values, sums, strict=True)
    )
    after, before = values[0], values[-1]
    moved = [Moved(row + 1, tasks[row], *pair) for row, pair in gains(before, after).items()]
    return EvalResult(
        **vars(measured),
        baseline=other[0] if other else None,
        change=change(before, after) if other else None,
        fixed=[each for each in moved if each.after > each.before],
        broken=[each for each in moved if each.after < each.before],
        leaked=leaked,
        error=failure and str(failure),
    )
