"""Starts verl's trainer on Ray, and stops all that it started."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Iterator
from typing import Any, cast

import ray
import transfer_queue
from omegaconf import DictConfig, OmegaConf
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from verl.trainer.constants_ppo import get_ppo_ray_runtime_env
from verl.trainer.main_ppo import TaskRunnerV1

from agl import UsageError
from agl_algorithm_verl._mailbox import NAME, Mailbox


@contextlib.contextmanager
def launched(config: DictConfig) -> Iterator[tuple[Any, asyncio.Future[None]]]:
    """Yields the mailbox, and the end of verl's trainer."""
    settings: Any = OmegaConf.to_container(config.ray_kwargs.ray_init, resolve=True)
    given = {key: value for key, value in settings.pop("runtime_env").items() if value is not None}
    variables = get_ppo_ray_runtime_env(config)["env_vars"] | given.pop("env_vars")
    variables["TRANSFER_QUEUE_ENABLE"] = "1"
    if variables.get("VERL_PLATFORM") == "cpu":
        variables["VERL_USE_EXTERNAL_MODULES"] = "agl_algorithm_verl._cpu.platform"
    with contextlib.ExitStack() as stack:
        if not ray.is_initialized():
            _connect({"log_to_driver": False, "runtime_env": given} | settings)
            stack.callback(ray.shutdown)
        with contextlib.suppress(ValueError):  # there is none
            ray.get_actor("TransferQueueController", namespace="transfer_queue")
            raise UsageError(
                "another verl job is using this Ray cluster, and the two would train on each "
                "other's rows: wait for it, or start another cluster"
            )
        # Here, where it can write to the run folder.
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        mailbox = ray.remote(Mailbox).options(name=NAME, num_cpus=0).remote()
        trainer = TaskRunnerV1.options(  # type: ignore[attr-defined]
            runtime_env={"env_vars": variables}, scheduling_strategy=here
        ).remote()
        for actor in (mailbox, trainer):
            stack.callback(ray.kill, cast(Any, actor))
        stack.callback(_leave_queue)
        yield mailbox, asyncio.ensure_future(cast(Any, trainer).run.remote(config))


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


def _leave_queue() -> None:
    """Its client is global, and would outlive this Ray job."""
    with contextlib.suppress(Exception):
        transfer_queue.close()
