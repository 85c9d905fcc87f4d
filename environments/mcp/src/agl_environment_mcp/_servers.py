"""Reads which servers `--env mcp:NAME` means, and opens a process or a session of each."""

import contextlib
import functools
import json
import os
import re
import shlex
import ssl
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, Literal, TextIO

import httpx2
from mcp import Client, StdioServerParameters
from mcp.client.sse import sse_client
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from pydantic import BaseModel, ValidationError

from agl import UsageError

FOLDER = "AGL_ROLLOUT_DIR"
_VARIABLE = re.compile(r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}")


class Server(BaseModel):
    """An entry of `mcpServers`, as Claude, Cursor and VS Code write it."""

    type: str | None = None
    command: str | None = None
    args: list[str] = []
    env: dict[str, str | int] = {}
    cwd: str | None = None
    url: str | None = None
    headers: dict[str, str] = {}
    disabled: bool = False

    @contextlib.asynccontextmanager
    async def connected(self, folder: str, log: TextIO | None) -> AsyncIterator[Client]:
        """What a process prints goes to `log`, or else to standard error."""
        variables = {**os.environ, FOLDER: folder}
        fill = functools.partial(_filled, variables=variables)
        headers = {name: fill(value) for name, value in self.headers.items()}
        # HTTP has sessions only in the protocol's versions with a handshake.
        mode: Literal["auto", "legacy"] = "auto" if self.command else "legacy"
        async with contextlib.AsyncExitStack() as stack:
            if self.command:
                # All of our variables: the runner's watchdog finds what to end by one of them.
                env = variables | {name: fill(str(value)) for name, value in self.env.items()}
                args, cwd = list(map(fill, self.args)), self.cwd and fill(self.cwd)
                program = StdioServerParameters(
                    command=fill(self.command), args=args, env=env, cwd=cwd
                )
                errors: Any = log  # sys.stderr has no file in a notebook
                target = stdio_client(program, errors)
            elif self.type == "sse":
                target = sse_client(fill(self.url or ""), headers)
            else:
                # The attempt's own time limit bounds a slow tool.
                limits = httpx2.Timeout(30, read=None)
                http = httpx2.AsyncClient(headers=headers, timeout=limits, verify=_tls())
                await stack.enter_async_context(http)
                target = streamable_http_client(fill(self.url or ""), http_client=http)
            yield await stack.enter_async_context(Client(target, mode=mode))


def servers_named(name: str) -> dict[str, Server]:
    """From a URL, a config file or a command."""
    if name.startswith(("http://", "https://")):
        kind = "sse" if name.partition("?")[0].rstrip("/").endswith("/sse") else None
        return {"server": Server(url=name, type=kind)}
    try:
        command, *args = shlex.split(name)
    except ValueError as error:
        raise UsageError(f"the MCP server's command cannot be read ({error})") from None
    if name.lower().endswith(".json") and (not args or os.path.isfile(name)):
        return _read_config(Path(name))
    return {"server": Server(command=command, args=args)}


def _read_config(path: Path) -> dict[str, Server]:
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"{path}: cannot be read as JSON ({error})") from None
    entries = isinstance(config, dict) and (config.get("mcpServers") or config.get("servers"))
    servers = {}
    for name, entry in entries.items() if isinstance(entries, dict) else ():
        try:
            server = Server.model_validate(entry)
        except ValidationError as error:
            problem = error.errors()[0]
            place = ".".join(map(str, (name, *problem["loc"])))
            raise UsageError(f"{path}: {place}: {problem['msg']}") from None
        if bool(server.command) == bool(server.url):
            raise UsageError(f"{path}: give the server {name!r} a `command` or a `url`")
        if not server.disabled:
            servers[name] = server
    if not servers:
        raise UsageError(f"{path}: it lists no server under `mcpServers`")
    return servers


def _filled(text: str, variables: dict[str, str]) -> str:
    """Expands ${NAME} and ${NAME:-default}."""

    def value(found: re.Match[str]) -> str:
        if (known := variables.get(found[1], found[2])) is None:
            raise UsageError(f"the MCP server needs the variable {found[1]}, which is not set")
        return known

    return _VARIABLE.sub(value, text)


@functools.cache
def _tls() -> ssl.SSLContext:
    return httpx2.create_ssl_context()  # slow to build, and each rollout has a client
