"""`agl eval`: one model's score, or two models' on the same tasks."""

import functools
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from agl._contracts.errors import AGLError, UsageError
from agl._contracts.masking import masked_settings
from agl._contracts.rollouts import Rollout, Task
from agl._contracts.trajectories import Trajectory
from agl._reports import leaks
from agl._reports.behaviour import Behaviour, behaviour, usage
from agl._reports.breakdown import ConstantAnswer, ValueScore, check_column, pass_rates
from agl._reports.comparison import ScoredPass, compared
from agl._reports.evaluations import next_slot
from agl._reports.scores import Change, Score, commonest_failure
from agl._storage.activity import EVALUATION, recorded_activity
from agl._storage.lineage import resolve_prompts, trained_on
from agl._training.plan import Plan, Program
from agl._training.resuming import inputs, recorded_settings
from agl._training.startup import started

logger = logging.getLogger("agl")


@dataclass(frozen=True)
class EvalMetrics(Behaviour, Score):
    cost: float | None
    """Dollars in all, if the model has a price."""
    interval: tuple[float, float] | None
    """The 95% interval of `mean_reward`."""
    pass_at_k: float | None
    """With several `samples`, the share of tasks on which any of them succeeds."""
    pass_hat_k: float | None
    """The share on which all do."""


@dataclass(frozen=True)
class ChangedTask:
    """A task whose reward differs between the baseline and the model. Rows count from 1."""

    row: int
    task: Task
    before: float
    after: float


@dataclass(frozen=True)
class EvalResult(EvalMetrics):
    baseline: EvalMetrics | None = None
    change: Change | None = None
    by: dict[str, ValueScore] = field(default_factory=dict)
    constant: ConstantAnswer | None = None
    fixed: list[ChangedTask] = field(default_factory=list)
    broken: list[ChangedTask] = field(default_factory=list)
    leaked: list[int] = field(default_factory=list)
    """The rows that the model's run trained on."""
    error: str | None = None
    """Why the evaluation stopped early."""


async def evaluate(
    plans: Sequence[Plan],
    program: Program | None,
    tasks: list[Task],
    path: Path,
    data: str | None,
    samples: int = 1,
) -> EvalResult:
    """`plans` holds the model's, and then the baseline's if there is one."""
    core, models = plans[0].core, [plan.core.model for plan in plans]
    if core.judge and not models[1:]:
        raise UsageError("--judge compares two models' replies: name the other with --baseline")
    check_column(tasks, core.by, data or "the data")
    repeated = dict(enumerate(task for task in tasks for _ in range(samples)))
    engines = [plan.engine(plan.core.model, training=False) for plan in plans]
    leaked = leaks.leaked(tasks, {each for model in models for each in trained_on(model)})
    passes: list[list[Rollout]] = [[], []]
    sums = [Counter[str]() for _ in plans]
    settings, failure = recorded_settings([core]), None

    def keep(used: Counter[str], trajectory: Trajectory) -> Rollout:
        used.update(usage(trajectory, core.success_reward))
        return trajectory.rollout

    async with started(plans[0], program, path) as services:
        store, folder = services.store, services.folder
        if leaked:
            logger.warning("%s", leaks.warning(leaked, len(tasks)))
        version, first = await next_slot(store, folder.id)
        about = {"model": core.model, "baseline": models[1] if models[1:] else None, "data": data}
        about = masked_settings(about) | {"step": first, "settings": settings, "samples": samples}
        try:
            async with recorded_activity(store, folder.id, EVALUATION, version, **about):
                # A judge needs the baseline's rollouts before it can score the model's.
                for index in sorted(range(len(plans)), reverse=bool(core.judge)):
                    plan, engine = plans[index], engines[index]
                    step, prompts = first + index, resolve_prompts(models[index])
                    # Training's resources have the versions from 0 up.
                    async with services.session(
                        plan, engine, prompts, first_version=-1 - step, user=core
                    ) as session:
                        if not (index or "settings" in folder.record):
                            await session.describe(settings, inputs(program, evaluation=tasks))
                        session.progress.begin(0, 0)
                        kept = functools.partial(keep, sums[index])
                        passes[index] = await session.measure(
                            repeated, "eval", step, kept, passes[1]
                        )
                    _explain(passes[index], sums[index])
                if failure := services.recorder.failure:
                    raise failure
        except AGLError as error:  # what was measured before an engine's failure still counts
            if error is not failure or isinstance(error, UsageError) or core.judge:
                raise
    found = compared(passes[1], passes[0], core, samples=samples)

    def metrics(scored: ScoredPass, used: Counter[str]) -> EvalMetrics:
        any_pass, all_pass = pass_rates(scored.rollouts, samples, core.success_reward)
        return EvalMetrics(
            **vars(scored.score),
            **vars(behaviour(used)),
            cost=used["cost"] or None,
            interval=scored.interval,
            pass_at_k=any_pass,
            pass_hat_k=all_pass,
        )

    measured, *other = map(metrics, filter(None, (found.after, found.before)), sums)
    moved = [ChangedTask(row + 1, tasks[row], *pair) for row, pair in found.moved.items()]
    return EvalResult(
        **vars(measured),
        baseline=other[0] if other else None,
        change=found.change,
        by=found.by,
        constant=found.constant,
        fixed=[each for each in moved if each.after > each.before],
        broken=[each for each in moved if each.after < each.before],
        leaked=leaked,
        error=failure and str(failure),
    )


def _explain(rollouts: Sequence[Rollout], used: Counter[str]) -> None:
    if all(each.reason for each in rollouts):
        logger.warning("Every rollout failed. %s", commonest_failure(rollouts, whole=True))
    elif any(each.reward is not None for each in rollouts) and not used["calls"]:
        logger.warning("No call reached the model, so this score is not the model's.")
