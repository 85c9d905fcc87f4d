"""What a reward function gets: the conversation, and the rollout's servers while they still run."""

import asyncio
from collections.abc import Awaitable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agl import UsageError
from agl_environment_mcp._tools import Tools, text_of


@dataclass(frozen=True)
class Episode:
    messages: list[dict[str, Any]]
    """The whole conversation, in OpenAI's format."""
    folder: Path
    """This rollout's own, which a server finds in AGL_ROLLOUT_DIR."""
    _tools: Tools

    @property
    def answer(self) -> str:
        """The agent's last words."""
        return self.messages[-1]["content"] or ""

    def call_tool(self, name: str, arguments: dict[str, Any] | None = None) -> Awaitable[str]:
        """Any of the tools, offered to the model or not. Raises if the tool fails."""
        _check_async()
        return self._call_tool(name, arguments)

    def read_resource(self, uri: str, server: str | None = None) -> Awaitable[str]:
        """A text resource. With several servers, name one: the default is the first."""
        _check_async()
        return self._read_resource(uri, server)

    async def _call_tool(self, name: str, arguments: dict[str, Any] | None) -> str:
        result = await self._tools.call(name, arguments or {})
        if result.is_error:
            raise RuntimeError(f"the reward's call of {name} failed: {text_of(result)}")
        return text_of(result)

    async def _read_resource(self, uri: str, server: str | None) -> str:
        clients = self._tools.clients
        result = await clients[server or next(iter(clients))].read_resource(uri)
        return "".join(getattr(each, "text", "") for each in result.contents)


def _check_async() -> None:
    """A plain function would compare a coroutine with its answer, and score a silent 0."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        raise UsageError(
            "a reward that asks the server must be `async def`, and await it"
        ) from None
