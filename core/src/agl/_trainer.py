"""`agl.Trainer`: training and evaluation from Python. The command line calls it too."""

import asyncio
import contextlib
import logging
import os
import secrets
import tempfile
import time
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from agl import _resume
from agl._assembly import Function, Plan, Program, assembled
from agl._datasets import Dataset, load_tasks
from agl._errors import UsageError
from agl._interfaces import TrainableEngine
from agl._options import read_config
from agl._rehearsal import DryRun, Rehearsal
from agl._reports import validation
from agl._run import Parts, Run
from agl._scores import Change, Score, change, score
from agl._stores import is_server
from agl._types import Rollout, Task

logger = logging.getLogger("agl")
T = TypeVar("T")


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


@dataclass(frozen=True)
class EvalResult(Score):
    baseline: Score | None = None
    change: Change | None = None
    error: str | None = None
    """Why the evaluation stopped early."""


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
            rehearsal = _run_to_end(self._chosen.rehearse(program, train, val))
            return TrainResult(self._run, 0, 0.0, None, None, None, rehearsal)
        return _run_to_end(self._fit(program, train, val))

    def evaluate(
        self, agent: Function | None, dataset: Dataset, *, baseline: str | None = None
    ) -> EvalResult:
        """Run each task once, and once more on the `baseline` model if one is given."""
        program = self._program(agent)
        tasks = load_tasks(dataset)
        with contextlib.ExitStack() as stack:
            path = self._plan.core.run or stack.enter_context(tempfile.TemporaryDirectory())
            return _run_to_end(self._evaluate(program, tasks, Path(path), baseline))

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
        options = [core, algorithm_options, plan.engine_options]
        engine = plan.engine(core.model, training=algorithm.needs == "gradients")
        if algorithm.needs == "gradients" and not isinstance(engine, TrainableEngine):
            raise UsageError(
                f"{core.algorithm} changes weights, and the {core.engine_name} engine cannot: "
                "leave out --endpoint to train the model here, or use it with agl eval"
            )
        path = Path(core.run or f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")
        if Path(core.model).resolve().is_relative_to(path.resolve()):
            raise UsageError("--model lies inside --run: to resume, name the model it started from")
        wanted = _resume.identity(options, train, val)

        async def work(parts: Parts) -> TrainResult:
            folder, store, started = parts.folder, parts.store, time.monotonic()
            saved = max(folder.checkpoints.steps(), default=-1)
            if saved >= 0:
                logger.info("Resuming %s after step %d", path, saved)
                for key, (old, new) in _resume.changes(folder, wanted).items():
                    logger.info("The setting %s changes from %r to %r", key, old, new)
            folder.update(**wanted)
            await store.rewind(folder.id, saved)
            parts.recorder.needs_tokens = algorithm.needs != "text"
            parts.progress.begin(max(saved, 0), core.steps)
            await algorithm.train(Run(parts, train, val))
            seconds, metrics = time.monotonic() - started, await store.metrics(folder.id)
            step = max(metrics, default=0)
            validated = [number for number, values in metrics.items() if "val_reward" in values]
            if not validated:
                return TrainResult(path, step, seconds, None, None, None)
            before = await validation(store, folder.id, validated[0], len(val))
            after = await validation(store, folder.id, validated[-1], len(val))
            return TrainResult(
                path, step, seconds, score(before), score(after), change(before, after)
            )

        async with assembled(
            core, program, path, lambda folder: _resume.check_same_run(folder, wanted, options)
        ) as machinery:
            return await machinery.using(engine, core.model, work)

    async def _evaluate(
        self, program: Program | None, tasks: list[Task], path: Path, baseline: str | None
    ) -> EvalResult:
        core = self._plan.core
        models = [core.model, baseline] if baseline else [core.model]
        engines = [self._plan.engine(model, training=False) for model in models]

        async def work(parts: Parts) -> list[Rollout]:
            calls = parts.recorder.calls
            rollouts = await parts.roll_out(tasks, "eval", 0, 1, core.val_temperature)
            if parts.recorder.calls == calls and score(rollouts).succeeded:
                logger.warning("No call reached the model, so this score is not the model's.")
            return rollouts

        async with assembled(core, program, path, lambda folder: None) as machinery:
            runs = [await machinery.using(e, m, work) for e, m in zip(engines, models, strict=True)]
            failure = machinery.recorder.failure
        if isinstance(failure, UsageError):
            raise failure
        return EvalResult(
            **vars(score(runs[0])),
            baseline=score(runs[1]) if baseline else None,
            change=change(runs[1], runs[0]) if baseline else None,
            error=failure and str(failure),
        )


def _run_to_end(work: Coroutine[Any, Any, T]) -> T:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        return _run_beside_loop(work)
    return asyncio.run(work)


def _run_beside_loop(work: Coroutine[Any, Any, T]) -> T:
    """A notebook's thread has a running loop already."""
    loop = asyncio.new_event_loop()
    task = loop.create_task(work)
    with contextlib.closing(loop), ThreadPoolExecutor(1) as pool:
        try:
            return pool.submit(loop.run_until_complete, task).result()
        finally:
            loop.call_soon_threadsafe(task.cancel)  # an interrupt stops the run too
