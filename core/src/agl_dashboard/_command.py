"""The command line of `agl ui`, and the same pages for `agl serve`."""

import argparse
import asyncio
import contextlib
from pathlib import Path
from typing import Any

from aiohttp import web

from agl import UsageError
from agl.plugin import Store, StoredRun
from agl.serving import HTTPService
from agl_dashboard._reviews import Review
from agl_dashboard._routes import REVIEWS, Dashboard
from agl_dashboard._runs import Runs, ShownRun

_USUAL_PORT = 4748


def _names(paths: list[Path]) -> list[str]:
    """Each path without the folders that all share."""
    parts = [path.resolve().parts for path in paths]
    while all(each[1:] and each[0] == parts[0][0] for each in parts):
        parts = [each[1:] for each in parts]
    return [str(Path(*each)) for each in parts]


class UI:
    """show runs in the browser, live"""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        add = parser.add_argument
        add("runs", type=Path, nargs="+", metavar="RUN", help="a run folder; several are overlaid")
        add("--host", default="127.0.0.1", help="any but loopback needs AGL_TOKEN")
        add("--port", type=int, metavar="N", help=f"default: {_USUAL_PORT}, or any that is free")

    async def run(self, args: argparse.Namespace) -> None:
        service, several = HTTPService(args.host, args.port), len(args.runs) > 1
        async with contextlib.AsyncExitStack() as stack:
            runs: dict[str, ShownRun] = {}
            for path, name in zip(args.runs, _names(args.runs), strict=True):
                run = await stack.enter_async_context(StoredRun.open(path))
                key = f"{run.id}-{len(runs)}" if run.id in runs else run.id  # a copied folder
                runs[key] = ShownRun(run.store, run.id, name, run.settings, run.folder, run.inputs)
            routes = Dashboard(Runs(given=runs), service).routes()
            try:
                port = _USUAL_PORT if args.port is None else args.port
                url = await stack.enter_async_context(service.serving(routes, port))
            except UsageError:
                if args.port is not None:
                    raise
                url = await stack.enter_async_context(service.serving(routes, 0))
            print(f"{url}/ui/{'#runs' * several}", flush=True)
            await asyncio.Event().wait()

    def routes(self, store: Store, service: HTTPService) -> list[web.RouteDef]:
        return Dashboard(Runs(store), service).routes()

    def operations(self) -> list[tuple[str, str, Any]]:
        return [
            (REVIEWS, "The rollouts of `run` that wait for a human score", None),
            (REVIEWS, "Give a rollout its human score", Review),
        ]
