"""Ways to learn weights on a trainable engine. For a new method, subclass `GRPO`."""

import importlib
from typing import TYPE_CHECKING, Any

from agl.plugin import hookimpl

if TYPE_CHECKING:
    from agl_algorithm_rl._grpo import GRPO

__all__ = ["GRPO"]


@hookimpl
def agl_algorithms() -> dict[str, str]:
    names = ("grpo", "ppo", "dpo", "sft")
    return {name: f"agl_algorithm_rl._{name}:{name.upper()}" for name in names}


def __getattr__(name: str) -> Any:
    if name not in __all__:  # each process imports this module, and few need torch
        raise AttributeError(f"module 'agl_algorithm_rl' has no attribute {name!r}")
    return importlib.import_module("agl_algorithm_rl._grpo").GRPO
