"""Reinforcement learning on a trainable engine."""

from agl.plugin import hookimpl


@hookimpl
def agl_algorithms() -> dict[str, str]:
    return {"grpo": "agl_algorithm_rl._grpo:GRPO"}
