"""The tools of one rollout's servers, as a chat API offers them and reads their results."""

import contextlib
import json
import re
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from typing import Any, TextIO

from mcp import Client, MCPError, types

from agl import Retry, UsageError
from agl.plugin import start_span
from agl_environment_mcp._servers import Server


@dataclass(frozen=True)
class Tools:
    clients: dict[str, Client]
    by_name: dict[str, tuple[Client, types.Tool]]

    def offered(self, names: list[str] | None) -> list[dict[str, Any]]:
        if unknown := set(names or ()) - self.by_name.keys():
            known = ", ".join(self.by_name)
            raise UsageError(f"env_args.tools names {min(unknown)!r}, but the tools are: {known}")
        return [
            {
                "type": "function",
                "function": {
                    "name": name,
                    "description": tool.description or "",
                    "parameters": tool.input_schema,
                },
            }
            for name, (_, tool) in self.by_name.items()
            if names is None or name in names
        ]

    async def call(self, name: str, arguments: dict[str, Any]) -> types.CallToolResult:
        client, tool = self.by_name[name]
        return await client.call_tool(tool.name, arguments)

    async def observe(self, name: str, arguments: str, allowed: list[str]) -> str:
        """What the model reads after its call. An error is an observation too."""
        if name not in allowed:
            return f"Error: there is no tool {name!r}. The tools are: {', '.join(allowed)}."
        try:
            values = json.loads(arguments or "{}")
        except ValueError:
            values = None
        if not isinstance(values, dict):
            return "Error: a tool's arguments must be a JSON object."
        span = start_span(name, "tool")
        try:
            text = text_of(await self.call(name, values))
        except MCPError as error:
            if error.code == types.CONNECTION_CLOSED:  # nothing more can be done, or scored
                raise RuntimeError(f"the MCP server ended while it ran {name}") from None
            if type(error).__name__ == "SessionNotFoundError":  # mcp 2.0 has no such class
                raise Retry("the MCP server lost the rollout's session") from None
            text = f"Error: {error}"
        if span:
            span.end({"input": values, "output": text})
        return text


@contextlib.asynccontextmanager
async def opened(
    servers: Mapping[str, Server], folder: str, log: TextIO | None = None
) -> AsyncIterator[Tools]:
    try:
        async with contextlib.AsyncExitStack() as stack:
            clients = {
                name: await stack.enter_async_context(server.connected(folder, log))
                for name, server in servers.items()
            }
            listed = [(name, tool) for name in clients for tool in await _listed(clients[name])]
            counts = Counter(tool.name for _, tool in listed)
            by_name = {}
            for server, tool in listed:
                name = tool.name if counts[tool.name] == 1 else f"{server}_{tool.name}"
                name = re.sub(r"[^\w-]", "_", name, flags=re.ASCII)  # all that chat APIs allow
                if name in by_name:
                    raise UsageError(f"two MCP tools would be named {name!r}: rename one")
                by_name[name] = clients[server], tool
            yield Tools(clients, by_name)
    except ExceptionGroup as group:  # the client's task groups wrap whatever passes through them
        error: Exception = group
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        raise error from error.__cause__


async def _listed(client: Client) -> list[types.Tool]:
    page = await client.list_tools()
    tools = list(page.tools)
    while page.next_cursor:
        page = await client.list_tools(cursor=page.next_cursor)
        tools += page.tools
    return tools


def text_of(result: types.CallToolResult) -> str:
    parts = []
    for block in result.content:
        inner = getattr(block, "resource", block)
        text = getattr(inner, "text", None)
        parts.append(
            f"[{block.type} {getattr(inner, 'uri', 'not shown')}]" if text is None else text
        )
    if not parts and result.structured_content is not None:
        parts.append(json.dumps(result.structured_content, ensure_ascii=False))
    text = "\n".join(parts)
    return f"Error: {text}" if result.is_error and not text.startswith("Error") else text
