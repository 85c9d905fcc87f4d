"""The `ray` executor: each runner is an actor on a cluster that is already running."""

import asyncio
import contextlib
import logging
import os
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from agl import AGLError, UsageError
from agl.plugin import Fleet, RunnerSpec
from agl_executor_ray._actor import Runner

logger = logging.getLogger("agl")

_CPUS = 0.25  # a runner mostly waits for the model
_PLACEMENT_SECONDS = 30


class RayExecutor(Fleet):
    def __init__(self, spec: RunnerSpec, bounds: tuple[int, int], log_file: Path | None) -> None:
        if callable(spec.agent) or callable(spec.reward):
            raise UsageError("the ray executor imports its functions: pass 'file.py:function'")
        # Without a server, the gateway listens on this machine's loopback alone.
        self._anywhere = spec.store.startswith(("http://", "https://"))
        self._python = spec.python
        self._connected = False
        self._options: dict[str, Any] = {"num_cpus": _CPUS}
        place = (
            (None, None) if self._anywhere else (os.getcwd(), log_file and str(log_file.resolve()))
        )
        actor = ray.remote(Runner)
        super().__init__(
            spec,
            bounds,
            lambda: _Handle(actor.options(**self._options).remote(spec, *place), spec.lease),
        )

    async def start(self) -> None:
        if not ray.is_initialized():
            self._connect()
        if self._python:
            self._options["runtime_env"] = {"py_executable": self._python}
        if not self._anywhere:
            logger.info("Ray's runners stay on this node. Pass --server to use the others.")
            here = ray.get_runtime_context().get_node_id()
            self._options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(here, soft=False)
        await super().start()

    async def stop(self) -> None:
        await super().stop()
        if self._connected:
            self._connected = False
            ray.shutdown()

    def _connect(self) -> None:
        # A Ray job brings its own files.
        ships = self._anywhere and "RAY_JOB_CONFIG_JSON_ENV_VAR" not in os.environ
        files = {"working_dir": os.getcwd(), "excludes": [".venv", ".git", "runs"]} if ships else {}
        try:
            ray.init(
                os.environ.get("RAY_ADDRESS", "auto"),
                runtime_env=files,
                logging_level=logging.ERROR,
            )
        except ConnectionError:
            raise UsageError(
                "no Ray cluster answers: `ray start --head`, or set RAY_ADDRESS"
            ) from None
        except (RayError, RuntimeError) as error:
            raise UsageError(f"Ray cannot take this folder or this Python: {error}") from None
        self._connected = True


class _Handle:
    def __init__(self, actor: Any, lease: float) -> None:
        self._actor = actor
        self._lease = lease

    async def start(self) -> None:
        while True:
            try:
                running, silence, error = await self._state(_PLACEMENT_SECONDS)
            except TimeoutError:
                logger.warning("A runner is waiting for %g of a CPU on the Ray cluster.", _CPUS)
                continue
            except RayError as failure:
                cause = str(failure).strip().rpartition("\n")[2]
                raise UsageError(
                    f"a runner failed to start ({cause}): is AGL on every node?"
                ) from None
            if error or not running:
                raise UsageError(error or "a runner ended while loading the agent: see its output")
            if silence is not None:
                return
            await asyncio.sleep(0.1)

    async def wait(self) -> None:
        with contextlib.suppress(RayError, TimeoutError):
            while True:
                running, silence, error = await self._state(2 * self._lease)
                if error:
                    raise AGLError(f"a runner failed: {error}")
                if not running or silence > 2 * self._lease:
                    return
                await asyncio.sleep(0.5)

    async def drain(self) -> None:
        self._actor.drain.remote()

    async def stop(self) -> None:
        if actor := vars(self).pop("_actor", None):
            ray.kill(actor)

    async def _state(self, seconds: float) -> Any:
        # Python 3.11's wait_for loses a cancellation that comes with the result.
        async with asyncio.timeout(seconds):
            return await asyncio.wrap_future(self._actor.state.remote().future())
