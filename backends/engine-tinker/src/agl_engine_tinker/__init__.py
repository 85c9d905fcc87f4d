"""Sampling and training on Tinker."""

from agl.plugin import hookimpl


@hookimpl
def agl_engines() -> dict[str, str]:
    return {"tinker": "agl_engine_tinker._engine:TinkerEngine"}
