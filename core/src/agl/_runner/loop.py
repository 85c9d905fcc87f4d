"""A runner: claims rollouts and keeps their leases."""

import asyncio
import contextlib
import dataclasses
import functools
import os
import socket
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import Any

from agl._contracts.executor import RunnerSpec
from agl._contracts.rollouts import Claim
from agl._contracts.store import RunnerStore
from agl._runner import hooks, routing
from agl._runner.agent import Agent, Starter
from agl._runner.attempt import run_attempt
from agl._runner.isolation import CrashIsolator
from agl._storage.opening import MAX_OUTAGE_SECONDS, is_server, open_store, with_retries

RunAttempt = Callable[[Claim], Coroutine[Any, Any, None]]
_POLL_SECONDS = 0.05


async def run_runner(
    spec: RunnerSpec, alive: Callable[[], None], draining: Callable[[], bool] = lambda: False
) -> None:
    """Run rollouts until cancelled, calling `alive` once the agent is loaded and often after.

    Returns, with no attempt in hand, once `draining` is true, or when timed-out code will not stop:
    replace the process then.
    """
    with loaded(spec) as agent:
        await serve(spec, agent, alive, draining)


@contextlib.contextmanager
def loaded(spec: RunnerSpec, on_main_thread: Starter | None = None) -> Iterator[Agent]:
    with (
        hooks.track_subprocesses_and_alarms(),
        routing.policy_models_set(spec.policy_models),
        contextlib.closing(Agent(spec, on_main_thread)) as agent,
        contextlib.nullcontext() if spec.command else hooks.installed(spec.adapters),
    ):
        yield agent


@contextlib.asynccontextmanager
async def connected(
    spec: RunnerSpec, agent: Agent, alive: Callable[[], None], every: float
) -> AsyncIterator[tuple[RunnerStore, RunAttempt]]:
    async def heartbeat() -> None:
        while not agent.out_of_resources:  # it may be unable to drain, so go silent
            alive()
            await asyncio.sleep(every)

    async with contextlib.AsyncExitStack() as stack:
        store = with_retries(await open_store(spec.store, wait=MAX_OUTAGE_SECONDS))
        stack.push_async_callback(store.close)
        gateway, traces = spec.gateway, {}
        if is_server(spec.store) or spec.command:
            from agl._runner.relay import Relay  # a local runner starts faster without aiohttp

            relay = Relay(
                gateway,
                in_users_folder=agent.is_command and not agent.workspaces,
                in_workspace=bool(agent.workspaces),
                takes_rewards=agent.rewards_by_otlp,
            )
            gateway, traces = await stack.enter_async_context(relay.serving()), relay.traces
        # A separate task, since a runner that waits for its store has not hung.
        stack.callback(asyncio.create_task(heartbeat()).cancel)
        yield store, functools.partial(run_attempt, store, agent, gateway, traces)


async def serve(
    spec: RunnerSpec, agent: Agent, alive: Callable[[], None], draining: Callable[[], bool]
) -> None:
    running: dict[str, asyncio.Task[None]] = {}
    if agent.workspaces:
        most = min(spec.concurrency, agent.workspaces.capacity)
        spec = dataclasses.replace(spec, concurrency=most)
    async with connected(spec, agent, alive, spec.lease / 4) as (store, attempt):
        if agent.is_importable:
            attempt = CrashIsolator(spec, store, attempt).run
        try:
            await _claim_and_renew(spec, store, attempt, running, lambda: agent.stuck or draining())
        finally:
            for task in running.values():
                task.cancel()
            await asyncio.gather(*running.values(), return_exceptions=True)


async def _claim_and_renew(
    spec: RunnerSpec,
    store: RunnerStore,
    attempt: RunAttempt,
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
