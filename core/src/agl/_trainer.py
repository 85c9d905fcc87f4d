"""`agl.Trainer`: training and evaluation from Python. The command line calls it too."""

import contextlib
import dataclasses
import logging
import os
import secrets
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from agl import _leaks, _loggers, _resume
from agl._assembly import Function, Plan, Program, assembled
from agl._blocking import run_to_end
from agl._datasets import Dataset, load_tasks
from agl._diagnosis import Watch
from agl._errors import UsageError
from agl._evaluation import EvalResult, evaluate
from agl._folder import RunFolder
from agl._interfaces import Algorithm, Engine, TrainableEngine
from agl._lineage import pin, resolve_model, resolve_prompts, trained_on
from agl._options import Options, folded, read_config
from agl._parts import Parts
from agl._rehearsal import DryRun, Rehearsal
from agl._reports import validation
from agl._run import Listener, Run
from agl._scores import Change, Score, change, score, side_by_side
from agl._stores import is_server
from agl._types import Task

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
    dry_run: Rehearsal | None = None
    prompts: dict[str, str] = field(default_factory=dict)
    """The tuned templates, by parameter."""
    model: str | None = None
    """The model to use, if the run changed no weights."""


class Trainer:
    """Takes the command line's options, and every setting, as keywords."""

    def __init__(
        self,
        *,
        config: str | os.PathLike[str] | None = None,
        dry_run: bool = False,
        **settings: Any,
    ) -> None:
        values = read_config(Path(config)) if config else {}
        values |= {
            k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in settings.items()
        }
        values = folded(values)
        if server := values.pop("server", None):
            if values.get("store") or not is_server(str(server)):
                raise UsageError(
                    "--server takes the place of --store, with the http URL of agl serve"
                )
            values["store"] = server
        self._command, self._reward = values.pop("command", None), values.pop("reward", None)
        self._chosen = DryRun(values) if dry_run else Plan(values)
        self._run = Path(str(values.get("run") or ""))

    @property
    def _plan(self) -> Plan:
        if isinstance(self._chosen, DryRun):
            raise UsageError("dry_run is for `fit`: to evaluate with no model, set engine=scripted")
        return self._chosen

    def fit(
        self, agent: Function | None, train_dataset: Dataset, val_dataset: Dataset | None = None
    ) -> TrainResult:
        """Train, or resume the run in `run`. With `command=` and `reward=`, the agent is None."""
        program = self._program(agent)
        train = load_tasks(train_dataset, "the training data")
        val = [] if val_dataset is None else load_tasks(val_dataset, "the validation data")
        if isinstance(self._chosen, DryRun):
            assert program
            rehearsal = run_to_end(self._chosen.rehearse(program, train, val))
            return TrainResult(self._run, 0, 0.0, None, None, None, rehearsal)
        return run_to_end(self._fit(program, train, val))

    def evaluate(
        self, agent: Function | None, dataset: Dataset, *, baseline: str | None = None
    ) -> EvalResult:
        """Run each task once, and once more on the `baseline` model if one is given."""
        program = self._program(agent)
        tasks = load_tasks(dataset)
        with contextlib.ExitStack() as stack:
            path = self._plan.core.run or stack.enter_context(tempfile.TemporaryDirectory())
            return run_to_end(evaluate(self._plan, program, tasks, Path(path), baseline))

    def _program(self, agent: Function | None) -> Program | None:
        """None if every runner comes through a server."""
        if isinstance(self._chosen, Plan):
            core, named = self._chosen.core, agent or self._command or self._reward
            if not core.bounds[1] or (is_server(core.store) and not named):
                return None
        return Program(agent, self._command, self._reward)

    async def _fit(
        self, program: Program | None, train: list[Task], val: list[Task]
    ) -> TrainResult:
        plan, core = self._plan, self._plan.core
        algorithm, algorithm_options = plan.algorithm()
        algorithm.check(train, val)
        if any(part.use == "human" for part in core.rewards) and not getattr(
            algorithm, "takes_reviews", False
        ):
            raise UsageError(
                f"{core.algorithm} cannot use human scores: leave that part of rewards out"
            )
        _loggers.check_installed(core.log_to)
        samples_itself = hasattr(algorithm, "engine")
        if samples_itself and (core.engine or core.endpoint):
            raise UsageError(f"{core.algorithm} samples by itself: leave out engine and --endpoint")
        options = [core, algorithm_options, Options() if samples_itself else plan.engine_options()]
        path = Path(core.run or f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")
        if Path(core.model).resolve().is_relative_to(path.resolve()):
            raise UsageError("--model lies inside --run: to resume, name the model it started from")
        wanted = _resume.identity(options, train, val)
        engine: Engine | None = None

        def prepare(folder: RunFolder) -> None:
            nonlocal engine
            _resume.check_same_run(folder, wanted, options)
            if not folder.checkpoints.steps():
                folder.update(prompts=resolve_prompts(core.model))
                inherited = trained_on(core.model)
                folder.note_trained_on(inherited | set(map(_leaks.fingerprint, train)))
            plan.pinned = folder.checkpoints.pinned = {core.model: pin(folder, core.model)}
            engine = _engine_for(algorithm, plan)

        async def work(parts: Parts) -> TrainResult:
            folder, store, started = parts.folder, parts.store, time.monotonic()
            saved = max(folder.checkpoints.steps(), default=-1)
            if saved >= 0:
                logger.info("Resuming %s after step %d", path, saved)
                for key, (old, new) in _resume.changes(folder, wanted).items():
                    logger.info("The setting %s changes from %r to %r", key, old, new)
            folder.update(**wanted)
            if leaked := _leaks.leaked(val, folder.trained_on):
                logger.warning("%s", _leaks.warning(leaked, len(val)))
            if saved > 0 and saved not in await store.metrics(folder.id):
                logger.warning("The store is older than step %d, so its figures have gaps.", saved)
            await _resume.rewind(store, folder.id, saved)
            parts.recorder.needs_tokens = algorithm.needs != "text"
            parts.progress.begin(max(saved, 0), core.steps)
            with contextlib.ExitStack() as stack:
                listeners: list[Listener] = [Watch(await store.metrics(folder.id))]
                for name in core.log_to:
                    opened = _loggers.logging_to(name, folder, saved + 1)
                    listeners.append(stack.enter_context(opened))
                await algorithm.train(Run(parts, train, val, listeners))
            return await _result(parts, len(val), time.monotonic() - started)

        async with assembled(plan, program, path, prepare) as machinery:
            assert engine
            prompts = machinery.folder.record.get("prompts", {})
            return await machinery.using(engine, core.model, work, prompts)


def _engine_for(algorithm: Algorithm, plan: Plan) -> Engine:
    core, training = plan.core, algorithm.needs == "gradients"
    if build := getattr(algorithm, "engine", None):
        return build(plan.spec(core.model, None, training=training))
    engine = plan.engine(core.model, training=training)
    if training and not isinstance(engine, TrainableEngine):
        raise UsageError(
            f"{core.algorithm} changes weights, and the {core.engine_name} engine cannot: leave "
            "out --endpoint to train the model here, or tune its prompt with --algorithm apo"
        )
    return engine


async def _result(parts: Parts, val_tasks: int, seconds: float) -> TrainResult:
    folder, store, path = parts.folder, parts.store, str(parts.folder.path)
    metrics = await store.metrics(folder.id)
    result = TrainResult(folder.path, max(metrics, default=0), seconds, None, None, None)
    if folder.checkpoints.steps():
        model = resolve_model(path)
        other = None if Path(model).resolve().is_relative_to(folder.path.resolve()) else model
        result = dataclasses.replace(result, prompts=resolve_prompts(path), model=other)
    if validated := [step for step, values in metrics.items() if "val_reward" in values]:
        before = await validation(store, folder.id, validated[0], val_tasks)
        after = await validation(store, folder.id, validated[-1], val_tasks)
        lowest = metrics[validated[-1]].get("val_lowest", 0.0)
        old, new = side_by_side([before, after], parts.options, lowest)
        result = dataclasses.replace(
            result, before=score(before, old), after=score(after, new), change=change(old, new)
        )
    return result
