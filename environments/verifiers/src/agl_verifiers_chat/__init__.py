"""verifiers' `null` harness, on this interpreter. verifiers finds a harness by its module's name.

The original has uv build an environment for its program, and downloads uv if there is none.
"""

import sys
from typing import Any

from verifiers.v1.harnesses.null import NullHarness
from verifiers.v1.runtimes import Runtime

__all__ = ["ChatHarness"]


class _ThisPython:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runtime, name)

    async def prepare_uv_script(self, script: str, *args: Any, **kwargs: Any) -> list[str]:
        await self._runtime.write(".agl-chat.py", script.encode())
        return [sys.executable, "-P", ".agl-chat.py"]


class ChatHarness(NullHarness):
    async def setup(self, runtime: Runtime) -> None:
        pass

    async def launch(self, ctx: Any, trace: Any, runtime: Any, *args: Any, **kwargs: Any) -> Any:
        local: Any = _ThisPython(runtime)
        return await super().launch(ctx, trace, local, *args, **kwargs)
