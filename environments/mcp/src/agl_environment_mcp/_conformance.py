"""The kit for `agl-conformance environment mcp`. Run as a program, it is the kit's server."""

import shlex
import sys
from typing import Any

title = "MCP"
library = "mcp"
name = shlex.join([sys.executable, "-P", __file__])
tasks = [{"question": f"Add {n} to the total.", "total": n} for n in (3, 4)]


def solution(task: dict[str, Any]) -> list[Any]:
    return [("add", {"n": task["total"]}), "Done."]


async def reward(task: dict[str, Any], episode: Any) -> float:
    return float(await episode.call_tool("add", {"n": 0}) == str(task["total"]))


if __name__ == "__main__":
    from mcp.server.mcpserver import MCPServer

    server, added = MCPServer("total", log_level="WARNING"), []

    @server.tool()
    def add(n: int) -> int:
        """Add to the total, and return it."""
        added.append(n)
        return sum(added)

    server.run()
