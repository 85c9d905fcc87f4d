"""A runner: claims rollouts and keeps their leases."""

import asyncio
import contextlib
import functools
import os
import socket
import time
from collections.abc import Callable, Coroutine
from typing import Any

from agl._interfaces import RunnerSpec, Store
from agl._runner import hooks
from agl._runner.attempt import run_attempt
from agl._runner.calling import Agent
from agl._stores import PATIENCE_SECONDS, is_server, open_store, patient
from agl._types import Claim

_POLL_SECONDS = 0.05


async def run_runner(
    spec: RunnerSpec, alive: Callable[[], None], draining: Callable[[], bool] = lambda: False
) -> None:
    """Run rollouts until cancelled, calling `alive` once the agent is loaded and often after.

    Returns, with no attempt in hand, once `draining` is true, or when timed-out code will not stop:
    replace the process then.
    """
    async with contextlib.AsyncExitStack() as stack:
        agent = Agent(spec)
        stack.callback(agent.close)
        if not spec.command:
            stack.enter_context(hooks.installed(spec.adapters))
        store = patient(await open_store(spec.store, wait=PATIENCE_SECONDS))
        stack.push_async_callback(store.close)
        gateway, traces = spec.gateway, {}
        if is_server(spec.store):
            from agl._runner.relay import Relay  # a local runner starts faster without aiohttp

            relay = Relay(gateway)
            gateway, traces = await stack.enter_async_context(relay.serving()), relay.traces
        attempt = functools.partial(run_attempt, store, agent, gateway, traces)
        running: dict[str, asyncio.Task[None]] = {}
        # Apart, since a runner that waits for its store has not hung.
        beating = asyncio.create_task(_beat(alive, spec.lease / 4))
        try:
            await _serve(spec, store, attempt, running, lambda: agent.stuck or draining())
        finally:
            for task in (beating, *running.values()):
                task.cancel()
            await asyncio.gather(beating, *running.values(), return_exceptions=True)


async def _beat(alive: Callable[[], None], seconds: float) -> None:
    while True:
        alive()
        await asyncio.sleep(seconds)


async def _serve(
    spec: RunnerSpec,
    store: Store,
    attempt: Callable[[Claim], Coroutine[Any, Any, None]],
    running: dict[str, asyncio.Task[None]],
    ending: Callable[[], bool],
) -> None:
    name = f"{socket.gethostname()}:{os.getpid()}"
    renew_at = busy_at = time.monotonic()
    while True:
        for attempt_id in [id for id, task in running.items() if task.done()]:
            if not (task := running.pop(attempt_id)).cancelled():
                task.result()  # the store failed
        if time.monotonic() >= renew_at:
            renew_at = time.monotonic() + spec.lease / 4
            live = await store.renew(list(running), spec.lease) if running else []
            for attempt_id in running.keys() - live:
                running[attempt_id].cancel()
        if ending():
            if not running:
                return
        elif room := spec.concurrency - len(running):
            for claim in await store.claim(spec.run, name, room, spec.lease):
                running[claim.attempt.id] = asyncio.create_task(attempt(claim))
        if running:
            busy_at = time.monotonic()
        # The longer it has been idle, the less often it asks.
        await asyncio.sleep(min(max(_POLL_SECONDS, (time.monotonic() - busy_at) / 100), 1))
