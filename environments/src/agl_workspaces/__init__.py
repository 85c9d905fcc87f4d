"""Announces the workspaces. It stands apart from `agl_environments`, which is slow to import."""

from agl.plugin import hookimpl


@hookimpl
def agl_workspaces() -> dict[str, str]:
    return {
        "sandbox": "agl_environments._workspace:Sandboxes",
        "folder": "agl_environments._workspace:Folders",
    }
