"""The record of one command that worked on a run: what it was, and whether it still lives."""

import asyncio
import contextlib
import dataclasses
import itertools
import json
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any, Literal

from agl._contracts.background import background_tasks
from agl._contracts.errors import AGLError, UsageError, describe
from agl._contracts.masking import masked_text
from agl._contracts.rollouts import Resource
from agl._contracts.store import StoreReader, TrainerStore

State = Literal["running", "finished", "stopped", "dead"]
MAIN = "agl.activity"
"""The resource for a run's training or hosting. Each start replaces its version 0."""
EVALUATION = "agl.evaluation"
"""The resource for evaluations, with one version for each."""
FORMAT = 1
_HEARTBEAT_SECONDS = 5.0
_DEAD_SECONDS = 60.0


@dataclass(frozen=True)
class Activity:
    state: State
    at: float
    """When it ended, or was last known to run, in Unix seconds."""
    error: str | None = None
    """Why it stopped."""
    about: dict[str, Any] = field(default_factory=dict)

    def checked(self, is_in_use: bool | None) -> "Activity":
        """Running becomes dead if the folder is unlocked, or with none after 60 s of silence."""
        lives = time.time() - self.at < _DEAD_SECONDS if is_in_use is None else is_in_use
        is_dead = self.state == "running" and not lives
        return dataclasses.replace(self, state="dead") if is_dead else self


async def read_activities(store: StoreReader, run: str, name: str) -> list[Activity]:
    found = []
    with contextlib.suppress(KeyError):
        for version in itertools.count():
            fields = json.loads((await store.resource(run, name, version)).value)
            if (number := fields.pop("format")) != FORMAT:
                raise UsageError(
                    f"{name}: format {number}, but this AGL reads {FORMAT}; upgrade it"
                )
            found.append(Activity(**fields))
    return found


@contextlib.asynccontextmanager
async def recorded_activity(
    store: TrainerStore, run: str, name: str = MAIN, version: int = 0, **about: Any
) -> AsyncIterator[None]:
    """Marks the block as running, and then says how it ended. The caller holds the run's folder."""

    async def put(state: State, error: str | None = None) -> None:
        await _put(store, run, name, version, Activity(state, time.time(), error, about))

    async def heartbeat() -> None:
        while True:
            await asyncio.sleep(_HEARTBEAT_SECONDS)
            with contextlib.suppress(AGLError):  # the run's own writes will meet it too
                await put("running")

    await _mark_dead(store, run)
    await put("running")
    try:
        async with background_tasks() as spawn:
            spawn(heartbeat())
            yield
    except BaseException as error:
        with contextlib.suppress(AGLError, TimeoutError):  # the store may be down
            await asyncio.wait_for(put("stopped", _why(error)), 10)
        raise
    await put("finished")


async def _mark_dead(store: TrainerStore, run: str) -> None:
    """We hold the folder's lock, so any activity that still says that it runs is dead."""
    for name in (MAIN, EVALUATION):
        for version, each in enumerate(await read_activities(store, run, name)):
            if each.state == "running":
                await _put(store, run, name, version, each.checked(is_in_use=False))


async def _put(store: TrainerStore, run: str, name: str, version: int, activity: Activity) -> None:
    text = json.dumps({"format": FORMAT, **vars(activity)})
    await store.put_resource(run, Resource(name, "setting", text, version))


def _why(error: BaseException) -> str:
    if not isinstance(error, Exception):
        return "it was interrupted"
    text = str(error).partition("\n")[0] if isinstance(error, AGLError) else describe(error)
    return masked_text(text)
