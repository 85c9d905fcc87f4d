"""A runner's process. On standard input: its spec, then orders, and the end to stop it.

A runner takes one order, to drain. With --apart, each order is the key of an attempt to run.
"""

import asyncio
import contextlib
import faulthandler
import gc
import json
import os
import queue
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from agl._contracts.errors import AGLError
from agl._contracts.executor import RunnerSpec
from agl._runner import apart, loop
from agl._runner.calling import Agent
from agl._tracing import spans

# The pipes are ours: the agent prints to the log, and reads nothing.
_input, _reports = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
_nothing = os.open(os.devnull, os.O_RDWR)
_orders: queue.SimpleQueue[str] = queue.SimpleQueue()


def _main() -> None:
    gc.set_threshold(20_000)  # frameworks load faster
    os.dup2(_nothing, 0)
    os.dup2(2, 1)
    if hasattr(os, "register_at_fork"):  # or a forked worker would hide that we have died
        os.register_at_fork(after_in_child=lambda: os.dup2(_nothing, _reports.fileno(), False))
    faulthandler.enable()
    spec = RunnerSpec(**json.loads(_input.readline()))
    # A client built at import time refuses to exist without a key.
    os.environ["OPENAI_API_KEY"] = os.environ.get("OPENAI_API_KEY") or "set-by-agl"
    threading.Thread(target=_read_orders, daemon=True).start()
    jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
    with _then_exit(), loop.loaded(spec, jobs.put if spec.concurrency == 1 else None) as agent:
        gc.freeze()  # or each full collection walks every object that the imports made
        threading.Thread(target=_serve, args=(spec, agent), name="agl-runner").start()
        while True:  # only the main thread can use signals, so a lone rollout gets it
            jobs.get()()


def _read_orders() -> None:
    with _then_exit():
        for line in _input:
            _orders.put(line)


def _serve(spec: RunnerSpec, agent: Agent) -> None:
    with _then_exit():
        if apart.FLAG in sys.argv:
            asyncio.run(_serve_apart(spec, agent))
        else:
            asyncio.run(loop.serve(spec, agent, _report, lambda: not _orders.empty()))


async def _serve_apart(spec: RunnerSpec, agent: Agent) -> None:
    agent.shares_process = False
    async with loop.connected(spec, agent, _report, apart.BEAT_SECONDS) as (store, attempt):
        while order := json.loads(await asyncio.to_thread(_orders.get)):
            spans.warnings.add(f"Rollouts ran again, each in its own process: {order['cause']}.")
            if claim := await store.authorize(order["key"]):
                await attempt(claim)
            agent.shares_process = True
            _report(fit=not agent.stuck)


def _report(error: str | None = None, **fields: Any) -> None:
    print(json.dumps({"error": error, **fields}), file=_reports, flush=True)


@contextlib.contextmanager
def _then_exit() -> Iterator[None]:
    """At once, since the agent's own threads may never end."""
    code = 1
    try:
        yield
        code = 0
    except AGLError as error:
        _report(str(error))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


_main()
