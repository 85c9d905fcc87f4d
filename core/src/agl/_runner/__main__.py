"""A runner's process. Standard input gives its spec, then messages. Closing it stops the runner.

Normally the only message is "drain". With --isolated, each is the key of one attempt to run.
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
from agl._runner import isolation, loop
from agl._runner.agent import Agent
from agl._tracing import spans

# Keep the pipes to the parent for ourselves. The agent prints to the log, and reads nothing.
_input, _reports = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
_devnull = os.open(os.devnull, os.O_RDWR)
_messages: queue.SimpleQueue[str] = queue.SimpleQueue()


def _main() -> None:
    gc.set_threshold(20_000)  # frameworks load faster
    os.dup2(_devnull, 0)
    os.dup2(2, 1)
    if hasattr(os, "register_at_fork"):  # a forked worker must not hold our pipe open
        os.register_at_fork(after_in_child=lambda: os.dup2(_devnull, _reports.fileno(), False))
    faulthandler.enable()
    spec = RunnerSpec(**json.loads(_input.readline()))
    # A client built at import time refuses to exist without a key.
    os.environ["OPENAI_API_KEY"] = os.environ.get("OPENAI_API_KEY") or "set-by-agl"
    threading.Thread(target=_read_messages, daemon=True).start()
    jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
    with _then_exit(), loop.loaded(spec, jobs.put if spec.concurrency == 1 else None) as agent:
        gc.freeze()  # or each full collection walks every object that the imports made
        threading.Thread(target=_serve, args=(spec, agent), name="agl-runner").start()
        while True:  # only the main thread can use signals, so a lone rollout gets it
            jobs.get()()


def _read_messages() -> None:
    with _then_exit():
        for line in _input:
            _messages.put(line)


def _serve(spec: RunnerSpec, agent: Agent) -> None:
    with _then_exit():
        if isolation.FLAG in sys.argv:
            asyncio.run(_serve_isolated(spec, agent))
        else:
            asyncio.run(loop.serve(spec, agent, _report, lambda: not _messages.empty()))


async def _serve_isolated(spec: RunnerSpec, agent: Agent) -> None:
    agent.shares_process = False
    heartbeat = isolation.HEARTBEAT_SECONDS
    async with loop.connected(spec, agent, _report, heartbeat) as (store, attempt):
        while message := json.loads(await asyncio.to_thread(_messages.get)):
            spans.warnings.add(f"Rollouts ran again, each in its own process: {message['cause']}.")
            if claim := await store.authorize(message["key"]):
                await attempt(claim)
            agent.shares_process = True
            _report(reusable=not agent.stuck)


def _report(error: str | None = None, **fields: Any) -> None:
    print(json.dumps({"error": error, **fields}), file=_reports, flush=True)


@contextlib.contextmanager
def _then_exit() -> Iterator[None]:
    """Exits with os._exit, since the agent's own threads may never end."""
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
