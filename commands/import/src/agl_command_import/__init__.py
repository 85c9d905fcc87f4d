"""`agl import`: an agent's production traces, as tasks and chats."""

from agl.plugin import hookimpl


@hookimpl
def agl_commands() -> dict[str, str]:
    return {"import": "agl_command_import._command:Import"}
