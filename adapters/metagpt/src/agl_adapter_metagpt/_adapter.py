"""MetaGPT has no hooks, so `Role.run` is wrapped."""

import contextlib
from typing import Any

from agl.plugin import exclusive, traced


def _name(role: Any) -> str:
    exclusive(role)
    return role.name or role.profile or type(role).__name__


class MetaGPTAdapter:
    conformance = "agl_adapter_metagpt._samples"

    def install(self) -> None:
        from metagpt.roles.role import Role  # here, since the import fails without a config file

        self._undo = contextlib.ExitStack()
        self._undo.enter_context(traced(Role, "run", "agent", _name))

    def uninstall(self) -> None:
        self._undo.close()

    def current_span(self) -> None:
        pass
