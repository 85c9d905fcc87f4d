"""The `mps` device: Apple silicon's GPU."""

from typing import Any, Literal

import torch

from agl import UsageError


class MPS:
    priority = -10  # below the CPU, since it has never run on a Mac
    collective_backend = "gloo"

    def missing(self) -> str | None:
        if not torch.backends.mps.is_built():
            return "it needs a Mac with Apple silicon, and torch for an arm64 Python"
        return None if torch.backends.mps.is_available() else "update macOS to 14 or later"

    def setup(self) -> str:
        return "mps"

    def dtype(self) -> Literal["float32", "bfloat16"]:
        return "float32"

    def memory(self) -> int:
        """Counts torch's cached pool, which grows with each new shape, as free."""
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()

    def settings(self, library: Literal["verl", "vllm"]) -> dict[str, Any]:
        raise UsageError(f"{library} does not run on Apple's GPU: pass --device cpu")
