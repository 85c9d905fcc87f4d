"""The commands that run until they are stopped: `agl serve`, `agl ui` and `agl run`."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import Coroutine
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError

from agl import _plugins
from agl._assembly import Program, runner_spec
from agl._dashboard.routes import Dashboard
from agl._dashboard.runs import Runs, ShownRun
from agl._errors import UsageError
from agl._gateway.http import errors, serving
from agl._options import RunnerOptions
from agl._otlp import receiving, sending
from agl._remote import wire
from agl._remote.client import Address
from agl._reports import opened
from agl._server.access import is_loopback
from agl._server.outbox import Outbox
from agl._server.routes import Routes
from agl._stores import TOKEN_VARIABLE, is_server, open_store, without_password

logger = logging.getLogger("agl")

_START_SECONDS = 20.0
_UI_PORT = 4748


@dataclass(frozen=True)
class Service:
    store: str = field(repr=False)
    host: str
    port: int
    grpc_port: int | None
    token: str | None = field(repr=False)
    alert_webhook: str | None = field(repr=False)
    otlp_export: str | None = field(repr=False)

    def __post_init__(self) -> None:
        _check_listening(self.host, (self.port, self.grpc_port), self.token)
        if is_server(self.store):
            raise UsageError("a server's --store is its database, and not another server")


def _check_listening(host: str, ports: tuple[int | None, ...], token: str | None) -> None:
    if not (token or is_loopback(host)):
        raise UsageError(
            f"--host {host} is open to others, and needs a token: set {TOKEN_VARIABLE}, "
            "to the output of `openssl rand -hex 32` for example"
        )
    if token and not (token.isascii() and token.isprintable()):
        raise UsageError("the token holds a line break or a letter that is not ASCII")
    if token and token != token.strip():
        raise UsageError("the token begins or ends with a space")
    if not all(0 <= (port or 0) < 2**16 for port in ports):
        raise UsageError("a port is a number from 0 to 65535")


async def serve(service: Service) -> None:
    webhook = collector = None
    if service.alert_webhook:
        webhook = Outbox("--alert-webhook", service.alert_webhook)
    if service.otlp_export:
        url = sending.traces_url(service.otlp_export)
        collector = Outbox("--otlp-export", url, sending.collector_headers())
    async with contextlib.AsyncExitStack() as stack:
        store = await open_store(service.store, wait=_START_SECONDS)
        stack.push_async_callback(store.close)
        for outbox in filter(None, (webhook, collector)):
            await stack.enter_async_context(outbox.sending())
        app = Routes(store, service.token, webhook, collector).app()
        url = await stack.enter_async_context(serving(app, service.host, service.port))
        if service.grpc_port is not None:
            listening = receiving.over_grpc(store, service.host, service.grpc_port)
            logger.info("OTLP over gRPC on port %d", await stack.enter_async_context(listening))
        logger.info("Serving %s", without_password(service.store))
        print(url, flush=True)
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()


async def ui(paths: list[Path], host: str, port: int | None, token: str | None) -> None:
    _check_listening(host, (port,), token)
    async with contextlib.AsyncExitStack() as stack:
        runs: dict[str, ShownRun] = {}
        for path in paths:
            folder, store = await stack.enter_async_context(opened(path))
            key = f"{folder.id}-{len(runs)}" if folder.id in runs else folder.id  # a copy
            name = str(path) if paths[1:] else path.resolve().name
            runs[key] = ShownRun(store, folder.id, name, folder.record.get("settings", {}))

        async def listen(port: int) -> str:
            app = web.Application(middlewares=[errors])
            app.add_routes(Dashboard(Runs(given=runs), token).routes())
            return await stack.enter_async_context(serving(app, host, port))

        try:
            url = await listen(_UI_PORT if port is None else port)
        except UsageError:
            if port is not None:
                raise
            url = await listen(0)
        print(f"{url}/ui/{'#runs' if paths[1:] else ''}", flush=True)
        await asyncio.Event().wait()


async def run(program: Program, server: str, options: RunnerOptions) -> None:
    address, queue = Address(server), options.queue or "default"
    executor_class = _plugins.load_plugin("executor", options.executor or "local")
    spec = runner_spec(options, program, wire.QUEUE + queue, server, f"{address.url}/v1")
    if not options.bounds[1]:
        raise UsageError("--runners 0 would run nothing: raise it, or give --max-runners")
    executor = executor_class(spec, options.bounds, None)
    await (await open_store(server, wait=_START_SECONDS)).close()
    try:
        await executor.start()
        logger.info("Taking rollouts from the queue %r of %s", queue, address.url)
        await executor.watch()
    finally:
        await executor.stop()


def until_stopped(work: Coroutine[Any, Any, None]) -> None:
    async def main() -> None:
        task = asyncio.ensure_future(work)
        for number in (signal.SIGTERM, signal.SIGINT):
            with contextlib.suppress(NotImplementedError):  # Windows
                asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        with contextlib.suppress(asyncio.CancelledError):
            await task

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logger.setLevel(logging.INFO)
    # Its reports of malformed requests quote their headers, keys included.
    logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
    asyncio.run(main())


def _is_our_fault(record: logging.LogRecord) -> bool:
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
