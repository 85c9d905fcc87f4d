"""Checks a plugin: `agl-conformance KIND NAME`, or `pytest --agl-conformance KIND:NAME`."""
