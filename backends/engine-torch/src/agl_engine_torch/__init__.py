"""The embedded engine, its learner for other engines to use, and the `cpu` and `mps` devices."""

import logging
from typing import TYPE_CHECKING, Any

from agl.plugin import hookimpl
from agl_engine_torch._options import LearnerOptions

if TYPE_CHECKING:
    from agl_engine_torch._learner.learner import TorchLearner

__all__ = ["LearnerOptions", "TorchLearner"]

# PEFT imports bitsandbytes in every run, and that warns of an optional kernel that we never use.
logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(
    lambda record: "gemm_4bit_forward" not in record.getMessage()
)


def __getattr__(name: str) -> Any:
    """Imports torch on first use only: every command imports this package to find its plugins."""
    if name != "TorchLearner":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from agl_engine_torch._learner.learner import TorchLearner

    return TorchLearner


@hookimpl
def agl_engines() -> dict[str, str]:
    return {"torch": "agl_engine_torch._engine:TorchEngine"}


@hookimpl
def agl_devices() -> dict[str, str]:
    return {"cpu": "agl_engine_torch._cpu:CPU", "mps": "agl_engine_torch._mps:MPS"}
