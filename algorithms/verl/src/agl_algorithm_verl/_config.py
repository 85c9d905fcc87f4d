"""Composes verl's config: its defaults, then ours, the device's, the user's, and the fixed keys."""

import contextlib
import dataclasses
import difflib
import importlib
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import hydra
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from agl import UsageError
from agl_algorithm_verl._options import VerlOptions

ENV = "ray_kwargs.ray_init.runtime_env.env_vars"
_ACTOR, _ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
# Below these, verl takes any key.
_OPEN = ("ray_kwargs.ray_init.", "override_", "_kwargs.", ".mixed_precision", ".wrap_policy")
_NO_EFFECT = {
    f"{_ROLLOUT}.top_p": "the trainer scores the whole distribution",
    f"{_ROLLOUT}.top_k": "the trainer scores the whole distribution",
    f"{_ROLLOUT}.val_kwargs": "set val_temperature",
    "trainer.v1.sampler": "set overlap and max_staleness",
    "data.shuffle": "AGL chooses the tasks",
    "reward.": "the agent gives the reward: see the setting rewards",
}


@dataclasses.dataclass(frozen=True)
class Job:
    model: str
    steps: int
    train_tasks: int
    folder: Path
    resume_from: Path | None = None
    pad_id: int | None = None
    """The one in the model's own config."""


def compose(options: VerlOptions, device: Mapping[str, Any], job: Job) -> DictConfig:
    given, fixed = dict(_flat(options.verl)), _fixed(options, job)
    groups = [
        f"{key}={given.pop(key)}" for key in list(given) if key == "model_engine" or "@" in key
    ]
    for key in given:
        why = next((why for start, why in _NO_EFFECT.items() if key.startswith(start)), None)
        if why or key in fixed:
            raise UsageError(f"verl.{key} cannot be set: {why or fixed[key][1]}")
    try:
        with hydra.initialize_config_module("verl.trainer.config", version_base=None):
            config = hydra.compose("ppo_trainer", groups)
        ours = {**_defaults(options, job), **device, **{k: v for k, (v, _) in fixed.items()}}
        for key, value in given.items():
            if key not in ours:
                _check_known(config, key)
            ours[key.lstrip("+")] = str(value) if key.startswith(ENV) else value
        with open_dict(config):
            for key, value in ours.items():
                OmegaConf.update(config, key, value, force_add=True)
            mini_batch = given.get(f"{_ACTOR}.ppo_mini_batch_size")
            updates = None if mini_batch else options.updates_per_step
            config.agl = {**_plan(config, options), "updates_per_step": updates}
        _validate(config)
    except (AssertionError, ValueError, TypeError, HydraException, OmegaConfBaseException) as error:
        raise UsageError(f"verl refuses these settings: {' '.join(str(error).split())}") from None
    return config


def _plan(config: DictConfig, options: VerlOptions) -> dict[str, bool]:
    """AGL's advantages are used unless the settings ask for an estimator of verl's."""
    algorithm = config.algorithm
    is_plain = algorithm.adv_estimator == "grpo" and algorithm.norm_adv_by_std_in_grpo
    hands_advantages = bool(is_plain and not algorithm.use_kl_in_reward)
    shapes_advantages = options.advantages or options.credit != "equal" or options.reward_smoothing
    if shapes_advantages and not hands_advantages:
        raise UsageError(
            "with these settings verl computes the advantages: leave out advantages, credit and "
            "reward_smoothing"
        )
    bypasses = bool((algorithm.rollout_correction or {}).get("bypass_mode"))
    has_kl = config.actor_rollout_ref.actor.use_kl_loss or algorithm.use_kl_in_reward
    if options.reference and (has_kl or bypasses):
        raise UsageError(
            "under verl, a KL term would undo the supervised steps, and bypass_mode has no scores "
            "for them: leave that out, or imitate the reference in a run of its own"
        )
    return {"hands_advantages": hands_advantages, "bypasses_scoring": bypasses}


def _defaults(options: VerlOptions, job: Job) -> dict[str, Any]:
    tokens = options.max_prompt_tokens + options.max_response_tokens
    tasks = min(options.tasks_per_step, job.train_tasks)
    defaults = {
        "algorithm.adv_estimator": "gae" if options.method == "ppo" else "grpo",
        "data.dataloader_num_workers": 0,
        # verl would take the tokenizer's, often the end of a turn, and freeze that embedding.
        "actor_rollout_ref.model.override_config.pad_token_id": job.pad_id,
        f"{_ACTOR}.optim.lr": options.learning_rate,
        f"{_ACTOR}.optim.weight_decay": 0.0,
        f"{_ACTOR}.use_kl_loss": bool(options.kl_coef),
        f"{_ACTOR}.kl_loss_coef": options.kl_coef,
        f"{_ACTOR}.use_dynamic_bsz": True,
        f"{_ACTOR}.ppo_max_token_len_per_gpu": max(16384, tokens),
        f"{_ACTOR}.ppo_mini_batch_size": max(1, tasks // options.updates_per_step),
        f"{_ROLLOUT}.name": "vllm",
        f"{_ROLLOUT}.tensor_model_parallel_size": 1,
        f"{_ROLLOUT}.max_model_len": tokens,
        "critic.model.path": job.model,
        "reward.num_workers": 0,
        "trainer.project_name": "agl",
        "trainer.experiment_name": job.folder.parent.name,
        "trainer.logger": [],
    }
    if options.overlap:
        defaults["algorithm.rollout_correction.rollout_is"] = "token"
    return defaults


def _fixed(options: VerlOptions, job: Job) -> dict[str, tuple[Any, str]]:
    """Each value, and what to do in place of changing it."""
    hook, data, run = "it joins verl to AGL", "pass --train and --val", "pass --run"
    return {
        "actor_rollout_ref.model.path": (job.model, "pass --model"),
        f"{_ACTOR}.checkpoint.save_contents": (["model", "optimizer", "extra", "hf_model"], hook),
        f"{_ACTOR}.checkpoint.async_save": (False, hook),
        f"{_ROLLOUT}.n": (options.group_size, "set group_size"),
        f"{_ROLLOUT}.temperature": (options.temperature, "set temperature"),
        f"{_ROLLOUT}.calculate_log_probs": (True, hook),
        f"{_ROLLOUT}.agent.agent_loop_manager_class": (None, hook),
        "data.train_batch_size": (
            min(options.tasks_per_step, job.train_tasks),
            "set tasks_per_step",
        ),
        "data.max_prompt_length": (options.max_prompt_tokens, "set max_prompt_tokens"),
        "data.max_response_length": (options.max_response_tokens, "set max_response_tokens"),
        "data.train_files": (str(job.train_tasks), data),
        "data.val_files": ("1", data),
        "data.custom_cls.path": ("pkg://agl_algorithm_verl._trainer", hook),
        "data.custom_cls.name": ("TaskNumbers", hook),
        "trainer.use_v1": (True, hook),
        "trainer.total_training_steps": (job.steps, "pass --steps, or set epochs"),
        "trainer.total_epochs": (job.steps, "set epochs"),
        "trainer.test_freq": (-1, "set val_every"),
        "trainer.val_before_train": (False, "pass --val"),
        "trainer.save_freq": (options.save_every, "set save_every"),
        "trainer.default_local_dir": (str(job.folder), run),
        "trainer.resume_mode": ("resume_path" if job.resume_from else "disable", run),
        "trainer.resume_from_path": (job.resume_from and str(job.resume_from), run),
    }


def _flat(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _check_known(config: DictConfig, key: str) -> None:
    """A key that starts with + is new, as in Hydra."""
    if key.startswith("+") or any(part in key for part in _OPEN):
        return
    *path, last = key.split(".")
    node: Any = OmegaConf.to_container(config)
    for name in path:
        node = node.get(name) if isinstance(node, dict) else None
    known = set(node) if isinstance(node, dict) else set()
    with contextlib.suppress(KeyError, TypeError):  # its dataclass has fields that its YAML lacks
        module, _, name = node["_target_"].rpartition(".")
        known |= {
            f.name for f in dataclasses.fields(getattr(importlib.import_module(module), name))
        }
    if last not in known:
        keys = [each for each, _ in _flat(OmegaConf.to_container(config))]  # type: ignore[arg-type]
        nearest = "".join(f": did you mean {k!r}?" for k in difflib.get_close_matches(key, keys, 1))
        raise UsageError(f"verl has no setting {key!r}{nearest}")


def _validate(config: DictConfig) -> None:
    from verl.trainer.ppo.utils import need_critic, need_reference_policy
    from verl.utils.config import omega_conf_to_dataclass, validate_config

    with warnings.catch_warnings(), contextlib.redirect_stdout(None):
        warnings.simplefilter("ignore")
        validate_config(config, need_reference_policy(config), need_critic(config))
        omega_conf_to_dataclass(config.actor_rollout_ref.rollout)
