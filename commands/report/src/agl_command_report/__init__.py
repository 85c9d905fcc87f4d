"""`agl report`: a run as one page to send to a colleague."""

from agl.plugin import hookimpl


@hookimpl
def agl_commands() -> dict[str, str]:
    return {"report": "agl_command_report._command:Report"}
