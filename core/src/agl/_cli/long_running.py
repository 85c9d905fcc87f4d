"""The commands that run until they are stopped: `agl run`, and those of plugins."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import Coroutine
from typing import Any

from aiohttp.http import HttpProcessingError

from agl._contracts import registry
from agl._contracts.errors import UsageError
from agl._runner.options import RunnerOptions
from agl._storage import wire
from agl._storage.http_store import Address
from agl._storage.opening import open_store
from agl._training.plan import Program, runner_spec

logger = logging.getLogger("agl")

_START_SECONDS = 20.0


async def run_runners(program: Program, server: str, options: RunnerOptions) -> None:
    address, queue = Address(server), options.queue or "default"
    executor_class = registry.load_plugin("executor", options.executor or "local")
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
    # aiohttp logs a malformed request with its headers, API keys included.
    logging.getLogger("aiohttp.server").addFilter(_is_server_error)
    asyncio.run(main())


def _is_server_error(record: logging.LogRecord) -> bool:
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
