"""Checks a plugin: `agl-conformance KIND NAME`, or `pytest --agl-conformance KIND:NAME`."""

from agl.plugin import hookimpl


@hookimpl
def agl_engines() -> dict[str, str]:
    return {"scripted": "agl_conformance._scripted:ScriptedEngine"}
