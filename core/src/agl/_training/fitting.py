"""Trains: begins or resumes a run in its folder, and hands it to the algorithm."""

import contextlib
import dataclasses
import logging
import secrets
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from pathlib import Path

from agl._contracts import lessons
from agl._contracts.algorithm import Algorithm
from agl._contracts.capabilities import BringsEngine, Pins
from agl._contracts.engine import Engine, TrainableEngine
from agl._contracts.errors import AGLError, UsageError
from agl._contracts.logger import LoggerSpec
from agl._contracts.rollouts import Task
from agl._reports import leaks
from agl._reports.agreement import Agreement
from agl._reports.breakdown import ConstantAnswer, ValueScore, check_column
from agl._reports.diagnosis import Finding
from agl._reports.no_gain import why_no_gain
from agl._reports.scores import Change, Score, commonest_failure
from agl._reports.stored_run import StoredRun
from agl._storage.activity import recorded_activity
from agl._storage.lineage import pin, resolve_model, resolve_pins, resolve_prompts, trained_on
from agl._storage.run_folder import RunFolder
from agl._training import held_out, resuming
from agl._training.dry_run import DryRunResult
from agl._training.plan import Plan, Program
from agl._training.run import TrainingRun
from agl._training.session import Session
from agl._training.startup import started
from agl._training.time_budget import TimeBudget
from agl._training.validations import Validations

logger = logging.getLogger("agl")


@dataclass(frozen=True)
class TrainResult:
    run: Path
    step: int
    seconds: float
    """Spent by this call, from the loaded model to the last checkpoint."""
    before: Score | None
    after: Score | None
    change: Change | None
    dry_run: DryRunResult | None = None
    prompts: dict[str, str] = field(default_factory=dict)
    """The tuned templates, by parameter."""
    model: str | None = None
    """The model to use, if the run changed no weights."""
    best_step: int | None = None
    """Of the kept checkpoint that validated best. 0 is the model that the run began with."""
    best_change: Change | None = None
    """That checkpoint's gain, with an interval that allows for having picked it."""
    by: dict[str, ValueScore] = field(default_factory=dict)
    constant: ConstantAnswer | None = None
    held_out: Path | None = None
    """The file of the tasks that the run set aside itself."""
    lessons: dict[str, str] = field(default_factory=dict)
    """The text that the gateway adds, by agent. That under "" goes to any other call."""
    agreement: Agreement | None = None
    """Of the judge with people's scores."""
    why_no_gain: list[Finding] = field(default_factory=list)
    """The likeliest reasons, if the interval of `change` reaches zero."""


async def fit(
    plan: Plan, program: Program | None, train: list[Task], val: list[Task]
) -> TrainResult:
    core, (algorithm, _) = plan.core, plan.algorithm()
    if core.minutes and not getattr(algorithm, "follows_steps", True):
        raise UsageError(f"{core.algorithm} fixes its steps at the start: leave out --minutes")
    if not val and getattr(algorithm, "trains_on_tasks", True) and held_out.is_wanted(core, train):
        check_column(train, core.by, "the training data")
        train, val = held_out.split(train, core.seed, core.by)
        plan.holds_out = bool(val)
    if core.by and not val:
        raise UsageError("--by splits the score on held-out tasks: pass --val")
    check_column(val, core.by, "the validation data")
    algorithm.check(train, val)
    takes_reviews = getattr(algorithm, "takes_reviews", False)
    if any(part.use == "human" for part in core.rewards) and not takes_reviews:
        raise UsageError(
            f"{core.algorithm} cannot use human scores: leave that part of rewards out"
        )
    if isinstance(algorithm, BringsEngine) and (core.engine or core.endpoint):
        raise UsageError(f"{core.algorithm} samples by itself: leave out engine and --endpoint")
    async with training(plan, program, train, val, algorithm) as (run, session):
        began = time.monotonic()
        try:
            await algorithm.train(run)
            if run.last_failures and not run.has_any_finished:
                raise AGLError("every rollout of the run failed.")
        except AGLError as error:
            if type(error) is not AGLError or not run.last_failures:
                raise
            cause = commonest_failure(run.last_failures, whole=True)
            raise AGLError(f"{error}\n{cause}") from None
        return await _result(session, time.monotonic() - began)


@contextlib.asynccontextmanager
async def training(
    plan: Plan,
    program: Program | None,
    train: list[Task],
    val: list[Task],
    algorithm: Algorithm | None,
) -> AsyncIterator[tuple[TrainingRun, Session]]:
    core, options = plan.core, [plan.core, *([plan.algorithm()[1]] if algorithm else [])]
    options += [] if isinstance(algorithm, BringsEngine) else [plan.engine_options()]
    path = Path(core.run or f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")
    if Path(core.model).resolve().is_relative_to(path.resolve()):
        raise UsageError("--model lies inside --run: to resume, name the model it started from")
    if core.judge_model and Path(core.judge_model.rsplit("@", 1)[0]).resolve().is_relative_to(
        path.resolve()
    ):
        raise UsageError("--judge-model lies inside --run: a policy may not be its own judge")
    wanted = resuming.identity(options, train, val)
    engine: Engine | None = None

    def prepare(folder: RunFolder) -> None:
        """Before any runner starts."""
        nonlocal engine
        resuming.check_same_run(folder, wanted, options)
        if not folder.checkpoints.steps():
            folder.update(prompts=resolve_prompts(core.model), pins=resolve_pins(core.model))
            folder.note_trained_on(trained_on(core.model).union(*leaks.fingerprints(train)))
        plan.pinned = folder.checkpoints.pinned = {core.model: pin(folder, core.model)}
        plan.pins = folder.record.get("pins", {})
        folder.checkpoints.latest_kept = core.keep_checkpoints
        engine = _engine_for(algorithm, plan)

    async with contextlib.AsyncExitStack() as stack:
        services = await stack.enter_async_context(started(plan, program, path, prepare))
        folder, store = services.folder, services.store
        assert engine
        await stack.enter_async_context(recorded_activity(store, folder.id))
        session = await stack.enter_async_context(
            services.session(plan, engine, folder.record.get("prompts", {}))
        )
        saved = max(folder.checkpoints.steps(), default=-1)
        if saved >= 0:
            logger.info("Resuming %s after step %d", path, saved)
            for key, (old, new) in resuming.changes(folder, wanted).items():
                logger.info("The setting %s changes from %r to %r", key, old, new)
            resuming.warn_of_changed_code(folder, program)
        given, code = resuming.given_settings(folder, plan.given), resuming.code_digests(program)
        folder.update(**wanted, given=given, code=code, holds_out=plan.holds_out)
        if plan.holds_out:
            held_out.write(folder, val)
        if isinstance(engine, Pins):
            folder.update(pins={**plan.pins, **engine.pins()})
        if plan.invocation:
            folder.update(invocation=plan.invocation.to_store(path))
        inputs = resuming.inputs(program, training=train, validation=val)
        await session.describe(wanted["settings"], inputs)
        if leaked := leaks.leaked(val, folder.trained_on):
            logger.warning("%s", leaks.warning(leaked, len(val)))
        if saved > 0 and saved not in await store.metrics(folder.id):
            logger.warning("The store is older than step %d, so its figures have gaps.", saved)
        await resuming.rewind(store, folder.id, saved)
        await (validations := Validations(store, folder, core)).restore()
        session.recorder.needs_tokens = bool(algorithm and algorithm.needs != "text")
        # One greedy loop can take longer than all the other rollouts together.
        session.recorder.ends_loops = bool(core.minutes) and "max_calls" not in given
        session.progress.begin(max(saved, 0), core.steps or 1)
        history = await store.metrics(folder.id) if core.minutes else {}
        budget = None
        if core.minutes:
            budget = TimeBudget(core.minutes, plan.began, history, is_judged=bool(core.judge))
        spec = LoggerSpec(folder.id, folder.path, wanted["settings"], saved + 1)
        listeners = [stack.enter_context(each.logging(spec)) for each in plan.loggers]
        run = TrainingRun(session, validations, train, val, listeners, budget)
        run.plan_steps(max(saved, 0))
        yield run, session


def _engine_for(algorithm: Algorithm | None, plan: Plan) -> Engine:
    core, needs_gradients = plan.core, bool(algorithm and algorithm.needs == "gradients")
    if isinstance(algorithm, BringsEngine):
        return algorithm.make_engine(plan.spec(core.model, None, training=needs_gradients))
    engine = plan.engine(core.model, training=needs_gradients or not algorithm)
    if needs_gradients and not isinstance(engine, TrainableEngine):
        raise UsageError(
            f"{core.algorithm} changes weights, and the {core.engine_name} engine cannot: leave "
            "out --endpoint to train the model here, or tune its prompt with --algorithm apo"
        )
    return engine


async def _result(session: Session, seconds: float) -> TrainResult:
    folder, store, path = session.folder, session.store, str(session.folder.path)
    read = await StoredRun(store, folder.id, "", folder.record["settings"], folder).reading()
    result = TrainResult(
        *(folder.path, read.step, seconds, None, None, None),
        best_step=read.best_step,
        best_change=read.best_change,
        agreement=read.agreement,
        why_no_gain=why_no_gain(read, folder.record["settings"]),
        held_out=folder.path / held_out.FILE if folder.record["holds_out"] else None,
    )
    if folder.checkpoints.steps():
        model = resolve_model(path)
        other = None if Path(model).resolve().is_relative_to(folder.path.resolve()) else model
        prompts = resolve_prompts(path)
        learned = {agent: text for agent, text in lessons.by_agent(prompts).items() if text}
        result = dataclasses.replace(
            result, prompts=lessons.templates(prompts), lessons=learned, model=other
        )
    if (found := read.validation) and found.before:
        scores = {"before": found.before.score, "after": found.after.score, "change": found.change}
        result = dataclasses.replace(result, **scores, by=found.by, constant=found.constant)
    return result
