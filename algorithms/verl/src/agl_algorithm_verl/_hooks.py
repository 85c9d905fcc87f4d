"""The classes that verl's config names. They run inside its trainer."""

import math
from typing import Any

import ray
import torch
from verl.trainer.ppo.v1 import trainer_base
from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer, ReplayBufferAsync
from verl.utils import tensordict_utils
from verl.utils.debug.metrics import calculate_debug_metrics

from agl_algorithm_verl import _gap
from agl_algorithm_verl._mailbox import NAME, Asked, Chosen, Ready


def _send(letter: Ready | Asked | Chosen) -> None:
    mailbox: Any = ray.get_actor(NAME)
    ray.get(mailbox.send.remote(letter))


def _with_gap(data: Any) -> dict[str, Any]:
    return calculate_debug_metrics(data) | {_gap.GAP: _gap.measure(data.batch)}


class TaskNumbers(torch.utils.data.Dataset[dict[str, Any]]):
    """verl shuffles, and keeps its place in, the tasks' numbers. The tasks stay with AGL."""

    def __init__(self, data_files: str, **_: Any) -> None:
        self._count = int(data_files)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"task": torch.tensor([index]), "raw_prompt": ""}


class Manager:
    """Takes the place of verl's agent loop."""

    config: Any = None

    @classmethod
    def create(cls, config: Any, llm_client: Any, **_: Any) -> "Manager":
        cls.config = config
        # No setting adds a metric, and this is where verl holds both sets of log-probabilities.
        trainer: Any = trainer_base
        trainer.calculate_debug_metrics = _with_gap
        _send(Ready(llm_client))
        return cls()

    def generate_sequences(self, prompts: Any) -> None:
        tasks = dict(zip(prompts["uid"], map(int, prompts["task"]), strict=True))
        step, validation = (
            tensordict_utils.get_non_tensor_data(prompts, key, False)
            for key in ("global_steps", "validate")
        )
        _send(Asked(int(str(step)), tasks, bool(validation)))


def replay_buffer(trainer_mode: str, **settings: Any) -> ReplayBuffer:
    """verl's own, which also tells us what it chose."""
    synchronous = trainer_mode == "sync"

    base: Any = ReplayBuffer if synchronous else ReplayBufferAsync

    class Telling(base):
        def sample(self, global_steps: int, partition_id: str, batch_size: int) -> Any:
            batch, metrics = super().sample(
                global_steps=global_steps, partition_id=partition_id, batch_size=batch_size
            )
            if partition_id == "train":
                _fit_mini_batches(len(batch))
                _send(Chosen(global_steps, {key.partition("_")[0] for key in batch.keys}))
            return batch, metrics

    refills = {"sync_refill_failed_groups": True, "gen_batch_size": 1} if synchronous else {}
    return Telling(trainer_mode=trainer_mode, poll_interval=0.2, **refills, **settings)


def _fit_mini_batches(rows: int) -> None:
    """With a fixed size, one row too many would get a whole gradient step to itself."""
    config = Manager.config
    if updates := config.agl.updates_per_step:
        # verl multiplies this size by the group's, and each worker takes an equal share.
        group = config.actor_rollout_ref.rollout.n
        workers = config.trainer.nnodes * config.trainer.n_gpus_per_node
        unit = workers // math.gcd(workers, group)
        size = unit * math.ceil(rows / (updates * group * unit))
        config.actor_rollout_ref.actor.ppo_mini_batch_size = size
        config.critic.ppo_mini_batch_size = size
