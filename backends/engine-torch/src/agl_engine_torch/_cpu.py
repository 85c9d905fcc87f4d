"""The `cpu` device."""

import contextlib
from pathlib import Path
from typing import Any, Literal

import psutil

_CGROUP = Path("/sys/fs/cgroup")
_FLOAT32 = {"param_dtype": "fp32", "reduce_dtype": "fp32", "buffer_dtype": "fp32"}
# verl has no CPU platform or CPU sampler, so agl-algorithm-verl registers the two named here.
_VERL = {
    "ray_kwargs.ray_init.runtime_env.env_vars.VERL_PLATFORM": "cpu",
    "actor_rollout_ref.rollout.name": "transformers",
    "trainer.device": "cpu",
    "trainer.n_gpus_per_node": 1,
    "transfer_queue.backend.SimpleStorage.num_data_storage_units": 1,
    "actor_rollout_ref.actor.strategy": "fsdp2",
    "actor_rollout_ref.actor.ppo_max_token_len_per_gpu": 2048,
    "critic.strategy": "fsdp2",
}
for _model in ("actor_rollout_ref.model", "critic.model"):
    _VERL[f"{_model}.use_remove_padding"] = False
    _VERL[f"{_model}.override_config.attn_implementation"] = "sdpa"
for _part in (*(f"actor_rollout_ref.{x}.fsdp_config" for x in ("actor", "ref")), "critic.fsdp"):
    _VERL |= {f"{_part}.use_torch_compile": False, f"{_part}.mixed_precision": _FLOAT32}


class CPU:
    priority = 0
    collective_backend = "gloo"

    def missing(self) -> str | None:
        return None

    def setup(self) -> str:
        return "cpu"

    def dtype(self) -> Literal["float32", "bfloat16"]:
        # Without Intel's AMX units, bfloat16 gains little or is emulated.
        info = Path("/proc/cpuinfo")
        return "bfloat16" if info.exists() and "amx_bf16" in info.read_text() else "float32"

    def memory(self) -> int:
        """In a container, the machine's free memory may be far above its own limit."""
        free = psutil.virtual_memory().available
        with contextlib.suppress(OSError, ValueError, KeyError):  # no such limit
            limit, stat = ((_CGROUP / name).read_text() for name in ("memory.max", "memory.stat"))
            held = dict(line.split() for line in stat.splitlines())
            return min(free, max(0, int(limit) - int(held["anon"]) - int(held["shmem"])))
        return free

    def settings(self, library: Literal["verl", "vllm"]) -> dict[str, Any]:
        return dict(_VERL) if library == "verl" else {"dtype": self.dtype()}
