"""Lets verl run on a CPU, to try a job before it goes to a cluster. verl imports it on start."""

import contextlib
import functools
import importlib
import os
import types
from typing import Any

import psutil
import ray
import torch
import transformers
from verl.plugin.platform import PlatformBase, PlatformRegistry, set_platform

_SAMPLER = "agl_algorithm_verl._cpu.sampler"
_DEVICE = "verl_cpu"
"""A Ray resource that nodes may declare in place of GPUs, so that workers spread over them."""


def _nothing(*_: Any, **__: Any) -> Any:
    return None


class _Module(types.ModuleType):
    """torch.cpu, with the calls of torch.cuda that verl makes and it lacks."""

    def __getattr__(self, name: str) -> Any:
        if "memory_" in name:
            return lambda *_: 0
        known = {
            "mem_get_info": lambda *_: (
                psutil.virtual_memory().available,
                psutil.virtual_memory().total,
            ),
            "get_device_name": lambda *_: "CPU",
            "get_rng_state": torch.get_rng_state,
            "set_rng_state": torch.set_rng_state,
            "manual_seed": torch.manual_seed,
            "manual_seed_all": torch.manual_seed,
            "empty_cache": _nothing,
        }
        return known.get(name) or getattr(torch.cpu, name)


@PlatformRegistry.register(platform="cpu")
class CPU(PlatformBase):
    device_name = vendor_name = "cpu"  # type: ignore[assignment]
    device_module = _Module("cpu")  # type: ignore[assignment]
    set_device = synchronize = set_allocator_settings = empty_cache = _nothing
    profiler_start = profiler_stop = cudart = is_ipc_supported = _nothing

    def is_available(self) -> bool:
        return True

    def current_device(self) -> Any:
        return "cpu"

    def device_count(self) -> int:
        return 1

    def manual_seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    manual_seed_all = manual_seed

    def get_device_capability(self, device_index: int = 0) -> tuple[None, None]:
        return None, None

    def communication_backend_name(self) -> str:
        return "gloo"

    def visible_devices_envvar(self) -> str:
        return "AGL_NO_DEVICES"

    def ray_resource_name(self) -> str:
        return _DEVICE if ray.is_initialized() and _DEVICE in ray.cluster_resources() else "CPU"

    def ray_resource_options(self, num_gpus: float) -> dict[str, Any]:
        if self.ray_resource_name() == _DEVICE:
            return {"resources": {_DEVICE: num_gpus}}
        return {"num_cpus": num_gpus}

    def ray_noset_envvars(self) -> list[str]:
        return []

    def nvtx_range(self, msg: str) -> Any:
        return contextlib.nullcontext()


def _value_model(local_path: str, torch_dtype: Any, model_config: Any, **_: Any) -> Any:
    """verl's own loader insists on FlashAttention."""
    load = transformers.AutoModelForTokenClassification.from_pretrained
    return load(local_path, dtype=torch_dtype, config=model_config, attn_implementation="sdpa")


def _install() -> None:
    set_platform(CPU())  # first, since the modules below ask for it as they load
    from verl.single_controller.ray import ResourcePoolManager
    from verl.utils import distributed, model
    from verl.workers.rollout import base, replica

    # It registers FSDP for GPUs and NPUs alone, counts only those, and would name gloo twice.
    os.environ["VERL_ENGINE_DEVICE"] = "cuda"
    ResourcePoolManager._check_resource_available = _nothing
    start = functools.partial(distributed.initialize_global_process_group_ray, backend="gloo")
    distributed.initialize_global_process_group_ray = start
    model.load_valuehead_model = _value_model
    base._ROLLOUT_REGISTRY["transformers", "async"] = f"{_SAMPLER}.Adapter"
    replica.RolloutReplicaRegistry.register(
        "transformers", lambda: importlib.import_module(_SAMPLER).Replica
    )


_install()
