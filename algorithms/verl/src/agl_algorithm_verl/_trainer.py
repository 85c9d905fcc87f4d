"""verl's own trainer, in a Ray actor. Our loop takes the place of its `fit`, and hands it batches.

Placement, the losses, weight transfer, and sleeping and waking the servers all stay verl's code.
"""

import math
import numbers
import types
from typing import Any

import torch
import transfer_queue
from omegaconf import DictConfig, OmegaConf
from transfer_queue import KVBatchMeta
from verl.trainer.ppo.v1 import get_trainer_cls
from verl.utils.debug import marked_timer
from verl.utils.tracking import Tracking

from agl_algorithm_verl import _queue
from agl_algorithm_verl._rows import Row

Metrics = dict[str, Any]


class TaskNumbers(torch.utils.data.Dataset[dict[str, Any]]):
    """verl insists on a dataset, and never reads this one."""

    def __init__(self, data_files: str, **_: Any) -> None:
        self._count = int(data_files)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"task": torch.tensor([index]), "raw_prompt": ""}


class _GapTooWide(Exception):
    pass


def _trainer_class(mode: str) -> Any:
    base: Any = get_trainer_cls(mode)

    class Handed(base):
        rows: dict[str, Row]
        max_gap = math.inf
        is_supervised = is_asleep = False
        prev_step_profile = curr_step_profile = False

        def on_sample_end(self) -> None:
            if not self.is_asleep:
                super().on_sample_end()
            self.is_asleep = True

        def _compute_old_log_prob(self, batch: KVBatchMeta, metrics: Metrics) -> KVBatchMeta:
            batch = super()._compute_old_log_prob(batch, metrics)
            version = self.global_steps - 1
            fresh = {key: row for key, row in self.rows.items() if min(row.versions) == version}
            if fresh and self.max_gap < math.inf:
                gap = metrics["logprob_gap"] = mean_gap(fresh, _queue.read(batch, "old_log_probs"))
                if not gap <= self.max_gap:
                    raise _GapTooWide
            return batch

        def _compute_advantage(self, batch: KVBatchMeta, metrics: Metrics) -> KVBatchMeta:
            ours = {key: row.advantages for key, row in self.rows.items()}
            if not self.is_supervised:  # for its importance weights, or for its own estimator
                batch = super()._compute_advantage(batch, metrics)
            if self.is_supervised or self.config.agl.hands_advantages:
                batch = _queue.write(batch, ours, "advantages", "returns")
            return batch

    return Handed


def mean_gap(rows: dict[str, Row], scored: dict[str, torch.Tensor]) -> float:
    """The mean size of the errors. In verl's own `rollout_corr/kl`, opposite errors cancel."""
    errors = [
        (scored[key] - torch.tensor(row.logprobs))[torch.tensor(row.mask).bool()]
        for key, row in rows.items()
    ]
    return torch.cat(errors).abs().mean().item()


class Trainer:
    def start(self, config: DictConfig) -> tuple[Any, int]:
        """Returns the client of the inference servers, and the version of the weights."""
        config.transfer_queue.enable = True
        OmegaConf.resolve(config)
        transfer_queue.init(config.transfer_queue)
        self._config, settings = config, config.trainer
        self._verl = _trainer_class(settings.v1.trainer_mode)(config=config)
        self._verl.timing_raw = {}
        self._verl.init()
        # Our own checkpoint holds the place in the data.
        self._verl.train_dataloader = types.SimpleNamespace(state_dict=dict)
        names = (settings.project_name, settings.experiment_name)
        self._tracking = Tracking(*names, settings.logger, OmegaConf.to_container(config))
        return self._verl.get_llm_client(), self._verl.global_steps

    def close(self) -> None:
        transfer_queue.close()
        if tracking := getattr(self, "_tracking", None):
            tracking.finish()

    def score(self, rows: list[Row], temperature: float) -> list[list[float]]:
        verl, keyed = self._verl, _queue.keyed(rows)
        self._take_devices(len(rows), temperature, 1)
        batch = verl._balance_batch(_queue.put(keyed), {})
        batch.extra_info |= {"compute_loss": False, "temperature": temperature}
        verl.actor_rollout_wg.compute_log_prob(batch)
        scores = _queue.read(batch, "log_probs")
        _queue.clear(batch)
        # Each position holds the log-probability of the token after it.
        return [scores[key][len(row.prompt) - 1 : -1].tolist() for key, row in keyed.items()]

    def update(
        self, rows: list[Row], temperature: float, max_gap: float, *, is_supervised: bool
    ) -> dict[str, float]:
        """If the log-probability gap is above `max_gap`, it returns that and changes nothing."""
        verl, metrics = self._verl, {}
        verl.global_steps += 1
        verl.timing_raw, verl.rows = {}, _queue.keyed(rows)
        verl.max_gap, verl.is_supervised = max_gap, is_supervised
        verl.curr_step_profile = verl.global_steps in (self._config.global_profiler.steps or ())
        handed = _queue.put(verl.rows)
        verl.replay_buffer = types.SimpleNamespace(sample=lambda **_: (handed, {}))
        use_critic, verl.use_critic = verl.use_critic, verl.use_critic and not is_supervised
        try:
            with marked_timer("step", verl.timing_raw):
                self._take_devices(len(rows), temperature, self._config.agl.updates_per_step)
                verl._start_profiling()
                batch = verl._step_once(metrics, verl.timing_raw, len(rows))
                verl._stop_profiling()
            verl._compute_metrics(batch, metrics, verl.timing_raw, verl.global_steps, epoch=0)
        except _GapTooWide:
            return {"logprob_gap": metrics["logprob_gap"]}
        finally:
            verl.use_critic = use_critic
        _queue.clear(batch)
        self._tracking.log(data=metrics, step=verl.global_steps)
        found = {name: float(v) for name, v in metrics.items() if isinstance(v, numbers.Real)}
        return {name: value for name, value in found.items() if math.isfinite(value)}

    def save(self) -> None:
        self._verl.on_sample_end()
        self._verl._save_checkpoint()

    def send_weights(self) -> None:
        if self._verl.is_asleep:
            self._verl.on_step_end()
        self._verl.is_asleep = False

    def _take_devices(self, rows: int, temperature: float, updates: int | None) -> None:
        verl, config = self._verl, self._config
        verl.on_step_begin()
        verl.on_sample_begin()
        verl.on_sample_end()
        config.actor_rollout_ref.rollout.temperature = temperature
        if config.agl.updates_per_step and updates:
            # With a fixed size, one row too many would get a whole gradient step to itself.
            # verl multiplies the size by the group's, and each worker takes an equal share.
            group = config.actor_rollout_ref.rollout.n
            workers = config.trainer.nnodes * config.trainer.n_gpus_per_node
            unit = workers // math.gcd(workers, group)
            size = unit * math.ceil(rows / (updates * group * unit))
            config.actor_rollout_ref.actor.ppo_mini_batch_size = size
            config.critic.ppo_mini_batch_size = size
