"""`agl serve`: one store and one gateway address for trainers and runners on many machines."""

from agl.plugin import hookimpl


@hookimpl
def agl_commands() -> dict[str, str]:
    return {"serve": "agl_server._command:Serve"}
