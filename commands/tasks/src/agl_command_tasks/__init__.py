"""`agl tasks`: new tasks that an agent can learn from."""

from agl.plugin import hookimpl


@hookimpl
def agl_commands() -> dict[str, str]:
    return {"tasks": "agl_command_tasks._command:Tasks"}
