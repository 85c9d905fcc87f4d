"""Ways to improve an agent that leave the weights alone."""

from agl.plugin import hookimpl


@hookimpl
def agl_algorithms() -> dict[str, str]:
    return {
        "apo": "agl_algorithm_apo._apo:APO",
        "gepa": "agl_algorithm_apo._gepa:GEPA",
        "select": "agl_algorithm_apo._select:Select",
    }
