"""The plugins that ship in the core. They register as any other does."""

from agl._contracts.registry import hookimpl


@hookimpl
def agl_adapters() -> dict[str, str]:
    return {"opentelemetry": "agl._tracing.capture:OpenTelemetryAdapter"}


@hookimpl
def agl_stores() -> dict[str, str]:
    client = "agl._storage.http_store:HTTPStore"
    return {"sqlite": "agl._storage.sqlite.store:SQLiteStore", "http": client, "https": client}


@hookimpl
def agl_engines() -> dict[str, str]:
    return {
        "endpoint": "agl._gateway.endpoint:EndpointEngine",
        "scripted": "agl._gateway.scripted:ScriptedEngine",
    }


@hookimpl
def agl_executors() -> dict[str, str]:
    return {
        "local": "agl._runner.processes:ProcessExecutor",
        "inline": "agl._runner.inline:InlineExecutor",
    }


@hookimpl
def agl_commands() -> dict[str, str]:
    return {"host": "agl._cli.host:HostCommand"}
