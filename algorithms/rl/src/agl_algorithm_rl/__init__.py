"""Ways to learn weights on a trainable engine."""

from agl.plugin import hookimpl


@hookimpl
def agl_algorithms() -> dict[str, str]:
    names = ("grpo", "ppo", "dpo", "sft")
    return {name: f"agl_algorithm_rl._{name}:{name.upper()}" for name in names}
