"""Train on Reasoning Gym's generated tasks."""

from agl.plugin import hookimpl


@hookimpl
def agl_environments() -> dict[str, str]:
    return {"reasoning-gym": "agl_environment_reasoning_gym._environment:ReasoningGym"}
