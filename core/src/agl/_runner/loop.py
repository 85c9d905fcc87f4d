"""A runner: claims rollouts and keeps their leases."""

import asyncio
import contextlib
import os
import socket
import time
from collections.abc import Callable

from agl._interfaces import RunnerSpec, Store
from agl._plugins import make_store
from agl._runner import hooks
from agl._runner.attempt import run_attempt
from agl._runner.calling import Agent

_POLL_SECONDS = 0.05


async def run_runner(spec: RunnerSpec, alive: Callable[[], None]) -> None:
    """Run rollouts until cancelled, calling `alive` once the agent is loaded and often after.

    Returns, with no attempt in hand, when timed-out code will not stop: replace the process then.
    """
    async with contextlib.AsyncExitStack() as stack:
        agent = Agent(spec)
        stack.callback(agent.close)
        if not spec.command:
            stack.enter_context(hooks.installed(spec.adapters))
        store: Store = make_store(spec.store)
        await store.open()
        stack.push_async_callback(store.close)
        running: dict[str, asyncio.Task[None]] = {}
        try:
            await _serve(spec, store, agent, running, alive)
        finally:
            for task in running.values():
                task.cancel()
            await asyncio.gather(*running.values(), return_exceptions=True)


async def _serve(
    spec: RunnerSpec,
    store: Store,
    agent: Agent,
    running: dict[str, asyncio.Task[None]],
    alive: Callable[[], None],
) -> None:
    name = f"{socket.gethostname()}:{os.getpid()}"
    renew_at = 0.0
    while True:
        for attempt_id in [id for id, task in running.items() if task.done()]:
            if not (task := running.pop(attempt_id)).cancelled():
                task.result()  # the store failed
        if time.monotonic() >= renew_at:
            renew_at = time.monotonic() + spec.lease / 4
            alive()
            live = await store.renew(list(running), spec.lease) if running else []
            for attempt_id in running.keys() - live:
                running[attempt_id].cancel()
        if agent.stuck:
            if not running:
                return
        elif room := spec.concurrency - len(running):
            for claim in await store.claim(spec.run, name, room, spec.lease):
                attempt = run_attempt(store, agent, claim, spec.gateway)
                running[claim.attempt.id] = asyncio.create_task(attempt)
        await asyncio.sleep(_POLL_SECONDS)
