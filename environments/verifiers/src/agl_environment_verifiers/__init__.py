"""Train on the environments of Prime Intellect's verifiers."""

from agl.plugin import hookimpl


@hookimpl
def agl_environments() -> dict[str, str]:
    return {"verifiers": "agl_environment_verifiers._environment:Verifiers"}
