"""Starts and stops what a run needs, cheapest checks first and the model last."""

import asyncio
import contextlib
import json
import logging
import shutil
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from agl._contracts import registry
from agl._contracts.background import background_tasks
from agl._contracts.engine import Engine
from agl._contracts.errors import UsageError, describe
from agl._contracts.executor import Executor
from agl._contracts.rollouts import ATTEMPTS, JUDGE, Resource
from agl._contracts.store import Store
from agl._gateway.budget import Meter
from agl._gateway.helper_models import HelperModels
from agl._gateway.recorder import Recorder
from agl._gateway.server import Gateway
from agl._gateway.tunnel import tunneled
from agl._reports.run_contents import check_store
from agl._runner.routing import in_trainer
from agl._storage.http_store import Address
from agl._storage.lineage import follow_move
from agl._storage.opening import is_server, open_store, with_retries, without_password
from agl._storage.run_folder import RunFolder
from agl._storage.waiting import Waiter
from agl._training.judging import Judging
from agl._training.options import CoreOptions
from agl._training.plan import Plan, Program, runner_spec
from agl._training.progress import Progress
from agl._training.reward_parts import RewardParts
from agl._training.session import Session
from agl._training.user_model import UserModel

logger = logging.getLogger("agl")


@contextlib.contextmanager
def _locked_folder(path: Path) -> Iterator[RunFolder]:
    """Removes a new folder again if bad input stops the run before it starts."""
    is_new = not path.exists()
    with RunFolder.locked(path) as folder:
        try:
            yield folder
        except UsageError:
            if is_new and not folder.record.get("started"):
                shutil.rmtree(path, ignore_errors=True)
            raise


@dataclass(frozen=True)
class Services:
    """A run's folder, store, gateway and runners, with no model yet."""

    folder: RunFolder
    store: Store
    recorder: Recorder
    progress: Progress
    executor: Executor | None
    spare_attempts: int
    """Extra attempts, for a rollout whose runner another task crashed."""

    @contextlib.asynccontextmanager
    async def session(
        self,
        plan: Plan,
        engine: Engine,
        prompts: Mapping[str, str],
        *,
        name: str | None = None,
        first_version: int = 0,
        user: CoreOptions | None = None,
    ) -> AsyncIterator[Session]:
        """Load the engine. While the block runs, dead runners are replaced.

        `user` has the settings that choose the simulated user, if they are not the plan's.
        """
        options, folder, store, recorder = plan.core, self.folder, self.store, self.recorder
        model = name or options.model
        waiter = Waiter(store, folder.id, lambda: recorder.failure, recorder.forget)
        models = HelperModels(plan.other_engine)
        rewards = RewardParts(options, store, folder.id, plan.rewards)
        tries = max(options.tries) + self.spare_attempts
        judging = Judging(options, store) if options.judge else None
        session = Session(
            *(options, folder, store, engine, recorder, self.progress, waiter, models),
            *(rewards, tries, judging),
        )

        async def watch_folder() -> None:
            while True:
                await asyncio.sleep(1)
                folder.check_whole()

        async def cancel_the_rest() -> None:
            # The next start does this too, so do not wait long for a store that is down.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(store.rewind(folder.id, None), 10)

        async def save_spending() -> None:
            folder.update(spent={"cost": recorder.meter.cost, "tokens": recorder.meter.tokens})

        async with contextlib.AsyncExitStack() as stack:
            for step in (engine.close, models.close, save_spending, cancel_the_rest):
                _on_exit(stack, step)
            stack.callback(folder.check_whole)  # a missing file would explain any other error
            spawn = await stack.enter_async_context(background_tasks())
            spawn(watch_folder())
            if self.executor:
                spawn(self.executor.watch())
            await rewards.start(models, recorder.meter)
            if judging:
                await judging.start(models, recorder.meter)
                await session.publish(
                    Resource(JUDGE, "setting", options.judge or "", first_version)
                )
            logger.info("Loading %s", model)
            await engine.start()
            recorder.use(engine, options)
            trains = bool(plan.pinned)
            recorder.user_engine = UserModel(user or options, models, engine, options.model, trains)
            await store.put_resource(
                folder.id, Resource(ATTEMPTS, "setting", json.dumps(options.tries), tries)
            )
            await session.publish(Resource("llm", "model", model, first_version))
            # An evaluation in a training run's folder leaves that run's engine on record.
            engine_name = (
                first_version < 0 and "settings" in folder.record and folder.record.get("engine")
            )
            folder.update(started=True, engine=engine_name or options.engine_name)
            for name, template in prompts.items():
                await session.publish(Resource(name, "prompt", template, first_version))
            yield session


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
async def started(
    plan: Plan,
    program: Program | None,
    path: Path,
    check: Callable[[RunFolder], None] = lambda folder: None,
) -> AsyncIterator[Services]:
    """With no program, runners come through a server. `check` may refuse the folder."""
    options = plan.core
    in_trainer.set(True)
    is_object = program and (callable(program.agent) or callable(program.reward))
    executor_class = registry.load_plugin(
        "executor", options.executor or ("inline" if is_object else "local")
    )
    async with contextlib.AsyncExitStack() as stack:
        folder = stack.enter_context(_locked_folder(path))
        if folder.record.get("started"):
            folder.check_whole()
        if folder.record.get("hosted"):
            raise UsageError(f"{path} holds what agl host recorded: choose another --run")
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
        store = with_retries(await open_store(url))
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
            await stack.enter_async_context(tunneled(url, folder.id, queue, gateway, recorder.fail))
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
        yield Services(folder, store, recorder, progress, executor, 0 if is_object else 10)
