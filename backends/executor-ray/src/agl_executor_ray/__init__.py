"""Run AGL's runners as Ray actors."""

from agl.plugin import hookimpl


@hookimpl
def agl_executors() -> dict[str, str]:
    return {"ray": "agl_executor_ray._executor:RayExecutor"}
