"""A runner's process. On standard input: its spec, a line to drain it, and the end to stop it."""

import asyncio
import contextlib
import gc
import json
import os
import sys
import threading

from agl._errors import AGLError
from agl._interfaces import RunnerSpec
from agl._runner.loop import run_runner


async def _main() -> None:
    gc.set_threshold(20_000)  # frameworks load faster
    # The pipes are ours: the agent prints to the log, and reads nothing.
    orders, reports = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    spec = RunnerSpec(**json.loads(orders.readline()))
    # A client built at import time refuses to exist without a key.
    os.environ["OPENAI_API_KEY"] = os.environ.get("OPENAI_API_KEY") or "set-by-agl"
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task
    draining = threading.Event()

    def end_with_parent() -> None:
        for _ in orders:
            draining.set()
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(task.cancel)
        threading.Event().wait(3)
        os._exit(1)

    def report(error: str | None = None) -> None:
        if not gc.get_freeze_count():
            gc.freeze()  # or each full collection walks every object that the imports made
        print(json.dumps({"error": error}), file=reports, flush=True)

    threading.Thread(target=end_with_parent, daemon=True).start()
    try:
        await run_runner(spec, report, draining.is_set)
    except AGLError as error:
        report(str(error))
    except asyncio.CancelledError:
        pass
    sys.stdout.flush()
    os._exit(0)  # the agent's own threads may never end


asyncio.run(_main())
