"""Training through verl."""

from agl.plugin import hookimpl


@hookimpl
def agl_algorithms() -> dict[str, str]:
    return {"verl": "agl_algorithm_verl._algorithm:Verl"}
