"""The command line of `agl serve`, and its start-up."""

import argparse
import asyncio
import contextlib
import logging

from agl import UsageError
from agl.plugin import without_password
from agl.serving import HTTPService, ServerProtocol, open_store
from agl_server import _alerts, _otlp_export
from agl_server._outbox import Destination, Outbox
from agl_server._routes import Routes

logger = logging.getLogger("agl")
_START_SECONDS = 20.0


class Serve:
    """serve a store and the gateway to trainers and runners"""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        add = parser.add_argument
        add(
            "--store",
            default="sqlite:///runs/server.db",
            metavar="URL",
            help="default: %(default)s",
        )
        add("--host", default="127.0.0.1", help="any but loopback needs AGL_TOKEN")
        add("--port", type=int, default=4747, metavar="N", help="default: %(default)s")
        add("--grpc-port", type=int, metavar="N", help="also take OTLP over gRPC")
        add("--alert-webhook", metavar="URL", help="told of each rollout that is given up")
        add("--otlp-export", metavar="URL", help="an OTLP/HTTP collector for the spans")

    async def run(self, args: argparse.Namespace) -> None:
        service = HTTPService(args.host, args.port, args.grpc_port)
        if args.store.startswith(("http://", "https://")):
            raise UsageError("a server's --store is its database, and not another server")
        destinations = []
        if url := args.alert_webhook:
            alerts = Destination("--alert-webhook", url, _alerts.is_given_up, _alerts.webhook_body)
            destinations.append(alerts)
        if args.otlp_export:
            url, headers = (
                _otlp_export.traces_url(args.otlp_export),
                _otlp_export.collector_headers(),
            )
            exports = Destination(
                "--otlp-export", url, lambda _: True, _otlp_export.export, headers
            )
            destinations.append(exports)
        async with contextlib.AsyncExitStack() as stack:
            store = await open_store(args.store, wait=_START_SECONDS)
            stack.push_async_callback(store.close)
            outboxes = [
                await stack.enter_async_context(Outbox(store, each).sending())
                for each in destinations
            ]
            routes = Routes(store, service, *outboxes).all()
            url = await stack.enter_async_context(service.serving(routes, args.port))
            if args.grpc_port is not None:
                listening = ServerProtocol.receiving_traces_over_grpc(
                    store, args.host, args.grpc_port
                )
                logger.info("OTLP over gRPC on port %d", await stack.enter_async_context(listening))
            logger.info("Serving %s", without_password(args.store))
            print(url, flush=True)
            await asyncio.Event().wait()
