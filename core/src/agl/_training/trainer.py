"""`agl.Trainer`: training and evaluation from Python. The command line calls it too."""

import contextlib
import functools
import os
import tempfile
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from agl._contracts.algorithm import Run
from agl._contracts.environment import Environment, Split, load_environment
from agl._contracts.errors import UsageError
from agl._contracts.options import parse
from agl._contracts.rollouts import Task
from agl._storage.lineage import locate
from agl._storage.opening import is_server
from agl._training.blocking import run_to_end
from agl._training.config import fold_dotted, read_config
from agl._training.dataset_images import DatasetOptions
from agl._training.datasets import Dataset, load_tasks
from agl._training.dry_run import DryRun
from agl._training.evaluation import EvalResult, evaluate
from agl._training.fitting import TrainResult, fit, training
from agl._training.inheritance import with_inherited
from agl._training.invocation import Invocation
from agl._training.plan import Function, Plan, Program, take_environment


class Trainer:
    """Takes the command line's options, and every setting, as keywords."""

    def __init__(
        self,
        *,
        config: str | os.PathLike[str] | None = None,
        dry_run: bool = False,
        **settings: Any,
    ) -> None:
        self._created = time.monotonic()
        values = read_config(Path(config)) if config else {}
        values |= {
            k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in settings.items()
        }
        values = fold_dotted(values)
        if server := values.pop("server", None):
            if values.get("store") or not is_server(str(server)):
                raise UsageError(
                    "--server takes the place of --store, with the http URL of agl serve"
                )
            values["store"] = server
        self._command, self._reward = values.pop("command", None), values.pop("reward", None)
        self._env = take_environment(values)
        self._values = values
        self._plan = DryRun(values) if dry_run else Plan(values)
        self._images = parse(DatasetOptions, values).image_columns
        self._run = Path(str(values.get("run") or ""))
        self._invocation: Invocation | None = None

    def fit(
        self,
        agent: Function | None = None,
        train_dataset: Dataset | None = None,
        val_dataset: Dataset | None = None,
    ) -> TrainResult:
        """Train, or resume the run in `run`. With `command=` or `env=`, the agent is None.

        With no training data, the environment's tasks are used.
        """
        began = self._created if self._invocation else time.monotonic()
        program = self._program(agent)
        if train_dataset is None:
            train_dataset = self._tasks("train", "--train")
            if val_dataset is None:
                val_dataset = self._environment.tasks("val") or None
        train = load_tasks(train_dataset, "the training data", self._images)
        val = []
        if val_dataset is not None:
            val = load_tasks(val_dataset, "the validation data", self._images)
        if isinstance(self._plan, DryRun):
            assert program
            result = run_to_end(self._plan.run(program, train, val))
            return TrainResult(self._run, 0, 0.0, None, None, None, result)
        plan = Plan(with_inherited(self._values, "train"))
        plan.invocation, plan.began, plan.given = self._invocation, began, self._values
        return run_to_end(fit(plan, program, train, val))

    def evaluate(
        self,
        agent: Function | None = None,
        dataset: Dataset | None = None,
        *,
        baseline: str | None = None,
        samples: int = 1,
    ) -> EvalResult:
        """Run each task `samples` times, and as often on the `baseline` model if one is given."""
        if samples < 1:
            raise UsageError(f"--samples must be 1 or more, not {samples}")
        if isinstance(self._plan, DryRun):
            raise UsageError("dry_run is for `fit`: to evaluate with no model, set engine=scripted")
        program = self._program(agent)
        source = self._tasks("val", "--data") if dataset is None else dataset
        tasks = load_tasks(source, image_columns=self._images)
        data = os.fspath(dataset) if isinstance(dataset, str | os.PathLike) else None
        data = self._invocation.val if self._invocation else data
        data = self._env["env"] if dataset is None else data
        # Greedy samples would all be the same.
        values = {"val_temperature": 1.0} | self._values if samples > 1 else self._values
        settings = [with_inherited(values, "eval")]
        if baseline := baseline and os.fspath(baseline):
            # A baseline that no run trained gets the model's prompting settings.
            given = values if locate(baseline) else settings[0]
            settings.append(with_inherited(given | {"model": baseline}, "eval"))
        with contextlib.ExitStack() as stack:
            path = self._plan.core.run or stack.enter_context(tempfile.TemporaryDirectory())
            plans = list(map(Plan, settings))
            return run_to_end(evaluate(plans, program, tasks, Path(path), data, samples))

    def _remember(self, invocation: Invocation) -> None:
        """The command line loads the datasets itself, and passes their paths here."""
        self._invocation = invocation

    @functools.cached_property
    def _environment(self) -> Environment:
        return load_environment(self._env["env"], self._env["env_args"])

    def _tasks(self, split: Split, flag: str) -> list[Task]:
        if not self._env["env"]:
            raise UsageError(f"there are no tasks: pass {flag}, or an --env that has its own")
        if not (tasks := self._environment.tasks(split)):
            raise UsageError(f"this environment has no tasks of its own: pass {flag}")
        return tasks

    def _program(self, agent: Function | None) -> Program | None:
        """None if every runner comes through a server."""
        if isinstance(self._plan, Plan):
            core, named = self._plan.core, agent or self._command or self._reward
            named = named or self._env["env"]
            if not core.bounds[1] or (is_server(core.store) and not named):
                return None
        # With "otlp" no function scores the output, and a judged rollout needs no reward.
        takes_reward = self._command or self._env["env"]
        unscored = "otlp" if takes_reward and self._values.get("judge") else None
        return Program(agent, self._command, self._reward or unscored, **self._env)


@contextlib.asynccontextmanager
async def open_run(
    agent: Function, train: Dataset, val: Dataset | None = None, **settings: Any
) -> AsyncIterator[Run]:
    """A real `Run`, for a test to drive. Unless settings say otherwise, its model is scripted."""
    with tempfile.TemporaryDirectory() as folder:
        defaults = {"engine": "scripted", "model": "scripted", "run": folder}
        plan = Plan(defaults | fold_dotted(settings))
        load = functools.partial(load_tasks, image_columns=plan.core.image_columns)
        tasks = load(train), [] if val is None else load(val)
        async with training(plan, Program(agent, None, None), *tasks, None) as (run, _):
            yield run
