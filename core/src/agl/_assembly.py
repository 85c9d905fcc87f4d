"""Starts and stops the machinery of a run, cheapest checks first and the model last."""

import asyncio
import contextlib
import logging
import shutil
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from agl import _plugins
from agl._blend.blending import Blend
from agl._errors import UsageError, describe
from agl._folder import RunFolder
from agl._gateway.recorder import Recorder
from agl._gateway.server import Gateway
from agl._interfaces import Algorithm, Engine, EngineSpec, Executor, RunnerSpec, Store
from agl._lineage import follow_move, resolve_model
from agl._meter import Meter
from agl._models import Models
from agl._options import CoreOptions, Options, RunnerOptions, options_of, parse, reject_unknown
from agl._parts import Parts
from agl._progress import Progress
from agl._remote.client import Address
from agl._remote.tunnel import attached
from agl._reports import check_store
from agl._stores import is_server, open_store, patient, with_password, without_password
from agl._types import ATTEMPTS, Resource
from agl._waiting import Waiter

logger = logging.getLogger("agl")
T = TypeVar("T")
Function = str | Callable[..., Any]


@dataclass(frozen=True)
class Program:
    """The user's agent: a function, or a command and the function that rewards its output."""

    agent: Function | None
    command: str | None
    reward: Function | None

    def __post_init__(self) -> None:
        if bool(self.agent) == bool(self.command):
            raise UsageError("give one agent: file.py:function, or --command with --reward")
        if bool(self.command) != bool(self.reward):
            raise UsageError("--command and --reward go together: give both, or neither")


class Plan:
    """Checked settings, and the plugins that they choose."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values
        self.pinned: dict[str, str] = {}
        """What a model's name stood for when the run began."""
        core = self.core = parse(CoreOptions, values)
        kinds: list[type[Options]] = [CoreOptions]
        if "algorithm" in values:
            algorithm, options = self.algorithm()
            kinds.append(type(options))
            if hasattr(algorithm, "engine") and not core.engine:
                reject_unknown(values, kinds)  # it brings an engine, which takes its settings
                return
        kinds.append(type(self.engine_options()))
        # Evaluation needs no algorithm installed, unless the settings speak of one.
        others = set(values).difference(*(kind.model_fields for kind in kinds))
        if others and core.algorithm in _plugins.registry().targets["algorithm"]:
            kinds.append(type(self.algorithm()[1]))
        reject_unknown(values, kinds)

    def algorithm(self) -> tuple[Algorithm, Options]:
        algorithm_class = _plugins.load_plugin("algorithm", self.core.algorithm)
        options = parse(options_of(algorithm_class), self._values)
        return algorithm_class(options), options

    def engine_options(self, name: str | None = None) -> Options:
        engine_class = _plugins.load_plugin("engine", name or self.core.engine_name)
        return parse(options_of(engine_class), self._values)

    def spec(self, model: str, endpoint: str | None, *, training: bool) -> EngineSpec:
        return EngineSpec(
            self.pinned.get(model) or resolve_model(model),
            endpoint,
            self.core.device,
            self.core.seed,
            training,
        )

    def engine(self, model: str, *, training: bool) -> Engine:
        spec = self.spec(model, self.core.endpoint, training=training)
        return _plugins.load_plugin("engine", self.core.engine_name)(spec, self.engine_options())

    def other_engine(self, model: str, name: str | None, endpoint: str | None) -> Engine:
        """Of the run's own kind, unless a kind or an endpoint is named."""
        if not (name or endpoint):
            return self.engine(model, training=False)
        name, spec = name or "endpoint", self.spec(model, endpoint, training=False)
        return _plugins.load_plugin("engine", name)(spec, self.engine_options(name))


def runner_spec(
    options: RunnerOptions, program: Program, run: str, store: str, gateway: str
) -> RunnerSpec:
    shared = options.model_dump(include={"concurrency", "lease", "adapters", "python"})
    return RunnerSpec(run, with_password(store), gateway, **shared, **vars(program))


@contextlib.contextmanager
def _held(path: Path) -> Iterator[RunFolder]:
    """Bad input leaves no half-made run behind."""
    is_new = not path.exists()
    with RunFolder.locked(path) as folder:
        try:
            yield folder
        except UsageError:
            if is_new and not folder.record.get("started"):
                shutil.rmtree(path, ignore_errors=True)
            raise


@dataclass(frozen=True)
class Machinery:
    plan: Plan
    folder: RunFolder
    store: Store
    recorder: Recorder
    progress: Progress
    executor: Executor | None
    spare_attempts: int
    """For a rollout whose runner another task brought down."""

    async def using(
        self,
        engine: Engine,
        model: str,
        work: Callable[[Parts], Coroutine[Any, Any, T]],
        prompts: Mapping[str, str],
        *,
        first_version: int = 0,
    ) -> T:
        """Load the engine and do the work, while dead runners are replaced."""
        options, folder, store, recorder = self.plan.core, self.folder, self.store, self.recorder
        waiter = Waiter(store, folder.id, lambda: recorder.failure, recorder.forget)
        models, blend = Models(self.plan.other_engine), Blend(options, store, folder.id)
        tries = options.attempts + self.spare_attempts
        parts = Parts(
            options, folder, store, engine, recorder, self.progress, waiter, models, blend, tries
        )

        async def load_and_work() -> T:
            await blend.start(models, recorder.meter)
            logger.info("Loading %s", model)
            await engine.start()
            recorder.engine = engine
            await store.put_resource(
                folder.id, Resource(ATTEMPTS, "setting", str(options.attempts), tries)
            )
            await parts.publish(Resource("llm", "model", model, first_version))
            folder.update(started=True, engine=options.engine_name)
            for name, template in prompts.items():
                await parts.publish(Resource(name, "prompt", template, first_version))
            return await work(parts)

        async def watch_folder() -> None:
            while True:
                await asyncio.sleep(1)
                folder.check_whole()

        async def cancel_the_rest() -> None:
            # Only tidying, which the next start does too: a store that is away must not hold us.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(store.rewind(folder.id, None), 10)

        async def save_spending() -> None:
            folder.update(spent={"cost": recorder.meter.cost, "tokens": recorder.meter.tokens})

        jobs: list[Coroutine[Any, Any, Any]] = [load_and_work(), watch_folder()]
        jobs += [self.executor.watch()] if self.executor else []
        tasks = [asyncio.create_task(job) for job in jobs]
        async with contextlib.AsyncExitStack() as stack:
            for step in (engine.close, models.close, save_spending, cancel_the_rest):
                _on_exit(stack, step)
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                folder.check_whole()  # if not, that is the cause of whatever else went wrong
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)
            result = next(task for task in tasks if task in done).result()
        return result


def _on_exit(stack: contextlib.AsyncExitStack, step: Callable[[], Awaitable[None]]) -> None:
    """A failure in clean-up never hides the error that led to it."""

    async def run(kind: object, earlier: BaseException | None, traceback: object) -> None:
        try:
            await step()
        except Exception as error:
            if earlier is None:
                raise
            logger.debug("Cleaning up failed too: %s", describe(error), exc_info=True)

    stack.push_async_exit(run)


@contextlib.asynccontextmanager
async def assembled(
    plan: Plan, program: Program | None, path: Path, check: Callable[[RunFolder], None]
) -> AsyncIterator[Machinery]:
    """With no program, runners come through a server. `check` may refuse the folder."""
    options = plan.core
    is_object = program and (callable(program.agent) or callable(program.reward))
    executor_class = _plugins.load_plugin(
        "executor", options.executor or ("inline" if is_object else "local")
    )
    async with contextlib.AsyncExitStack() as stack:
        folder = stack.enter_context(_held(path))
        if folder.record.get("started"):
            folder.check_whole()
        follow_move(folder)
        check(folder)
        recorded = options.store and without_password(options.store)
        if not folder.record.get("started"):
            folder.update(store=recorded)
        elif recorded and recorded != folder.record.get("store"):
            raise UsageError(f"{path} keeps its rollouts in another store: leave --store out")
        url = options.store or folder.store_url
        if not is_server(url) and (options.queue or not program):
            raise UsageError("runners elsewhere need a server: start agl serve, and pass --server")
        store = patient(await open_store(url))
        _on_exit(stack, store.close)
        await check_store(folder, store)
        await store.rewind(folder.id, None)
        meter = Meter(options.budget, options.token_budget, **folder.spent, save=folder.note_spent)
        recorder = Recorder(store, options, meter)
        progress = Progress(lambda: recorder.tokens)
        stack.enter_context(progress.shown(path / "run.log"))
        gateway = await stack.enter_async_context(Gateway(store, recorder).serving())
        if is_server(url):
            queue, server = options.queue or (None if program else "default"), Address(url).url
            await stack.enter_async_context(attached(url, folder.id, queue, gateway, recorder.fail))
            gateway = f"{server}/v1"
            if queue:
                logger.info(
                    "Runners join with: agl run AGENT --server %s --queue %s", server, queue
                )
        executor: Executor | None = None
        if program:
            spec = runner_spec(options, program, folder.id, url, gateway)
            executor = executor_class(spec, options.bounds, path / "runner.log")
            assert executor
            _on_exit(stack, executor.stop)
            await executor.start()
        yield Machinery(plan, folder, store, recorder, progress, executor, 0 if is_object else 10)
