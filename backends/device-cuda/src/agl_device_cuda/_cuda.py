"""The `cuda` device. It takes the first GPU of CUDA_VISIBLE_DEVICES, and verl takes them all."""

import importlib.util
import logging
import os
import shutil
import warnings
from typing import Any, Literal

import torch

logger = logging.getLogger("agl")

# verl's default is flash-attn, and only that keeps the rows of an unpadded batch apart.
_PADDED = {"use_remove_padding": False, "override_config.attn_implementation": "sdpa"}
_MODELS = ("actor_rollout_ref.model", "critic.model")
_WITHOUT_FLASH = {f"{model}.{key}": value for model in _MODELS for key, value in _PADDED.items()}


class CUDA:
    priority = 30
    collective_backend = "nccl"

    def missing(self) -> str | None:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            if torch.version.cuda and torch.cuda.is_available():
                return None
        needs = []
        if not shutil.which("nvidia-smi"):
            needs.append("install NVIDIA's driver (nvidia-smi is not on the PATH)")
        if not torch.version.cuda:
            needs.append(f"install a CUDA build of torch in place of {torch.__version__}")
        if needs:
            return ", and ".join(needs)
        if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None and not caught:
            return f"CUDA_VISIBLE_DEVICES={visible!r} names no GPU of this machine"
        cause = f" ({str(caught[0].message).splitlines()[0]})" if caught else ""
        return f"torch finds no GPU{cause}: install a driver for CUDA {torch.version.cuda} or later"

    def setup(self) -> str:
        # On an H100 torch prefers cuDNN's attention, which builds a plan for each new shape.
        torch.backends.cuda.enable_cudnn_sdp(False)
        return "cuda"

    def dtype(self) -> Literal["float32", "bfloat16"]:
        # Before Ampere, bfloat16 is emulated.
        return "bfloat16" if torch.cuda.get_device_capability()[0] >= 8 else "float32"

    def memory(self) -> int:
        """Counts the memory that torch has reserved but not allocated as free."""
        unused = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        return torch.cuda.mem_get_info()[0] + unused

    def environments(self) -> list[dict[str, str]]:
        """For each visible GPU, the variables under which a process sees it alone."""
        count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
        names = visible.split(",")[:count] if visible else map(str, range(count))
        return [{"CUDA_VISIBLE_DEVICES": name.strip()} for name in names]

    def settings(self, library: Literal["verl", "vllm"]) -> dict[str, Any]:
        if library == "vllm":
            return {"dtype": self.dtype()}
        settings = {
            "ray_kwargs.ray_init.runtime_env.env_vars.VERL_PLATFORM": "nvidia",
            "trainer.device": "cuda",
            "trainer.n_gpus_per_node": torch.cuda.device_count(),
        }
        if importlib.util.find_spec("flash_attn"):
            return settings
        logger.warning("flash-attn is not installed, so verl pads its batches, which is slower.")
        return settings | _WITHOUT_FLASH
