"""The `cpu` device."""

from pathlib import Path
from typing import Any, Literal

import psutil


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
        return psutil.virtual_memory().available

    def settings(self, library: Literal["verl", "vllm"]) -> dict[str, Any]:
        return {"trainer.device": "cpu"} if library == "verl" else {"dtype": self.dtype()}
