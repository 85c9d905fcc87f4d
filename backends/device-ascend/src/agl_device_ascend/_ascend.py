"""The `ascend` device. It takes the first NPU of ASCEND_RT_VISIBLE_DEVICES, and verl takes all."""

import importlib
import os
from importlib import metadata
from typing import Any, Literal

from packaging.version import Version

from agl import UsageError
from agl_device_ascend import _cann


def _version(name: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=name)), None)


def _npu() -> Any:
    return importlib.import_module("torch_npu").npu


class Ascend:
    priority = 20
    collective_backend = "hccl"

    def missing(self) -> str | None:
        torch, torch_npu = Version(_version("torch") or "0"), _version("torch-npu")
        fitting = f"torch-npu=={torch.major}.{torch.minor}.*"
        if not torch_npu:
            return f"install CANN, the NPU's driver and {fitting}"
        if Version(torch_npu).release[:2] != torch.release[:2]:
            return f"torch-npu {torch_npu} does not fit torch {torch}: install {fitting}"
        if problem := _cann.problem(torch_npu):
            return problem
        if visible := os.environ.get("ASCEND_RT_VISIBLE_DEVICES"):
            ids = [int(each) if each.strip().isdecimal() else -1 for each in visible.split(",")]
            if min(ids) < 0 or ids != sorted(set(ids)):
                return f"ASCEND_RT_VISIBLE_DEVICES={visible!r} must list NPU numbers, lowest first"
        try:
            if _npu().is_available():
                return None
        except Exception as error:  # it raises plain Exceptions
            return f"torch-npu fails to load ({str(error).strip().splitlines()[0]})"
        return "no NPU answers: check `npu-smi info` and ASCEND_RT_VISIBLE_DEVICES"

    def setup(self) -> str:
        _npu().set_device(0)
        return "npu"

    def dtype(self) -> Literal["float32", "bfloat16"]:
        return "bfloat16" if _npu().is_bf16_supported() else "float32"

    def memory(self) -> int:
        """Counts the memory that torch has reserved but not allocated as free."""
        npu = _npu()
        return npu.mem_get_info()[0] + npu.memory_reserved() - npu.memory_allocated()

    def environments(self) -> list[dict[str, str]]:
        """For each visible NPU, the variables under which a process sees it alone."""
        visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
        names = visible.split(",") if visible else map(str, range(_npu().device_count()))
        return [{"ASCEND_RT_VISIBLE_DEVICES": name.strip()} for name in names]

    def settings(self, library: Literal["verl", "vllm"]) -> dict[str, Any]:
        if _version("vllm") and not _version("vllm-ascend"):
            raise UsageError(
                "vLLM reaches an NPU through vllm-ascend: install its matching release"
            )
        if library == "vllm":
            return {"dtype": self.dtype()}
        return {
            "ray_kwargs.ray_init.runtime_env.env_vars.VERL_PLATFORM": "huawei",
            "trainer.device": "npu",
            "trainer.n_gpus_per_node": _npu().device_count(),
            "actor_rollout_ref.actor.use_torch_compile": False,
            "actor_rollout_ref.actor.fsdp_config.use_torch_compile": False,
            "actor_rollout_ref.ref.fsdp_config.use_torch_compile": False,
            "critic.fsdp.use_torch_compile": False,
        }
