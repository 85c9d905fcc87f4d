"""`agl ui`: runs in the browser."""

from agl.plugin import hookimpl


@hookimpl
def agl_commands() -> dict[str, str]:
    return {"ui": "agl_dashboard._command:UI"}
