"""Train a tool-calling agent on an MCP server's tools."""

from agl.plugin import hookimpl


@hookimpl
def agl_environments() -> dict[str, str]:
    return {"mcp": "agl_environment_mcp._environment:MCPEnvironment"}
