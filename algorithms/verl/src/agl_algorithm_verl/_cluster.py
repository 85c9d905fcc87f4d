"""Starts verl's trainer on Ray, and stops all that it started."""

import asyncio
import contextlib
import logging
import os
import socket
from collections.abc import AsyncIterator, Iterator
from typing import Any

import ray
from omegaconf import DictConfig, OmegaConf
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from verl.trainer.constants_ppo import get_ppo_ray_runtime_env

from agl import AGLError, UsageError
from agl.plugin import EngineError
from agl_algorithm_verl._trainer import Trainer

logger = logging.getLogger("agl")
_CLOSING_SECONDS = 20


class Cluster:
    config: DictConfig

    @contextlib.asynccontextmanager
    async def joined(self, config: DictConfig) -> AsyncIterator[None]:
        self.config = config
        settings: Any = OmegaConf.to_container(config.ray_kwargs.ray_init, resolve=True)
        given = {k: value for k, value in settings.pop("runtime_env").items() if value is not None}
        variables = get_ppo_ray_runtime_env(config)["env_vars"] | given.pop("env_vars")
        variables["TRANSFER_QUEUE_ENABLE"] = "1"
        if variables.get("VERL_PLATFORM") == "cpu":
            variables["VERL_USE_EXTERNAL_MODULES"] = "agl_algorithm_verl._cpu.platform"
        async with contextlib.AsyncExitStack() as stack:
            if not ray.is_initialized():
                _connect({"log_to_driver": False, "runtime_env": given} | settings)
                stack.callback(ray.shutdown)
            _check_unused()
            # On this node, where it can write to the run folder.
            node = ray.get_runtime_context().get_node_id()
            here = NodeAffinitySchedulingStrategy(node, soft=False)
            self._trainer: Any = (
                ray.remote(Trainer)
                .options(runtime_env={"env_vars": variables}, scheduling_strategy=here)
                .remote()
            )
            stack.callback(ray.kill, self._trainer)
            stack.push_async_callback(self._close)
            yield

    async def call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """A method of `Trainer`."""
        with as_agl_error():
            return await getattr(self._trainer, method).remote(*args, **kwargs)

    async def _close(self) -> None:
        with contextlib.suppress(AGLError, TimeoutError):  # it has died, or waits for a dead worker
            await asyncio.wait_for(self.call("close"), _CLOSING_SECONDS)


@contextlib.contextmanager
def as_agl_error() -> Iterator[None]:
    try:
        yield
    except RayError as error:
        logger.debug("verl failed", exc_info=True)
        cause = str(error).strip().splitlines()[-1]
        raise EngineError(
            f"verl failed: {cause} (the traceback is in run.log). To go on from the last "
            "checkpoint, repeat the command"
        ) from None


def _check_unused() -> None:
    with contextlib.suppress(ValueError):  # there is none
        ray.get_actor("TransferQueueController", namespace="transfer_queue")
        raise UsageError(
            "another verl job is using this Ray cluster, and the two would train on each "
            "other's rows: wait for it, or start another cluster"
        )


def _connect(settings: dict[str, Any]) -> None:
    settings = {"address": os.environ.get("RAY_ADDRESS", "auto")} | settings
    host, _, port = str(settings["address"]).rpartition(":")
    try:
        if port.isdigit() and "/" not in host:  # Ray would try a dead address for many minutes
            socket.create_connection((host.strip("[]"), int(port)), 10).close()
        ray.init(**settings)
    except OSError:
        raise UsageError(
            "verl needs a Ray cluster, and none answers: `ray start --head`, or set RAY_ADDRESS"
        ) from None
