"""Ways to learn weights on a trainable engine. For a new method, subclass `GRPO`."""

import importlib
from typing import TYPE_CHECKING, Any

from agl.plugin import hookimpl

if TYPE_CHECKING:
    from agl_algorithm_rl._batch import Batch
    from agl_algorithm_rl._group_relative import GroupRelative
    from agl_algorithm_rl._grpo import GRPO
    from agl_algorithm_rl._logprob_gap import check_gap, resampled_gap
    from agl_algorithm_rl._options import AdvantageOptions

__all__ = ["GRPO", "AdvantageOptions", "Batch", "GroupRelative", "check_gap", "resampled_gap"]

# Every process imports this module, and few need torch.
_MODULES = {"GRPO": "_grpo", "AdvantageOptions": "_options", "Batch": "_batch"}
_MODULES |= {"GroupRelative": "_group_relative"}
_MODULES |= {"check_gap": "_logprob_gap", "resampled_gap": "_logprob_gap"}


@hookimpl
def agl_algorithms() -> dict[str, str]:
    names = ("grpo", "ppo", "dpo", "sft")
    return {name: f"agl_algorithm_rl._{name}:{name.upper()}" for name in names}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'agl_algorithm_rl' has no attribute {name!r}")
    return getattr(importlib.import_module(f"agl_algorithm_rl.{_MODULES[name]}"), name)
