"""A run in a store, for a plugin that shows or exports it."""

import contextlib
import json
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from agl._contracts.images import REFERENCE, load_images
from agl._contracts.rollouts import ABOUT, Mode, Rollout
from agl._contracts.store import Store
from agl._contracts.trajectories import Trajectory
from agl._contracts.triplets import read_trajectory
from agl._reports import evaluations
from agl._reports.agreement import agreement
from agl._reports.comparison import first_and_last, gain_of_best
from agl._reports.diagnosis import diagnose
from agl._reports.run_contents import opened
from agl._reports.run_state import RunState, read_state
from agl._reports.status import RunStatus, best_step
from agl._reports.task_results import task_results
from agl._storage.run_folder import RunFolder
from agl._storage.scanning import scan


@dataclass
class StoredRun:
    store: Store
    id: str
    name: str = ""
    settings: Mapping[str, Any] = field(default_factory=dict)
    folder: RunFolder | None = None
    inputs: Mapping[str, Any] = field(default_factory=dict)
    """Its agent and its data, in brief. Empty if the release that ran it did not store them."""
    _ended: dict[int, evaluations.Evaluation] = field(default_factory=dict, repr=False)

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, path: Path) -> AsyncIterator["StoredRun"]:
        """The run in this folder. It may be running."""
        async with opened(path) as (folder, store):
            settings = folder.record.get("settings", {})
            run = cls(store, folder.id, path.resolve().name, settings, folder)
            await run.read_settings()
            yield run

    async def read_settings(self) -> None:
        """Reads `name`, `settings` and `inputs` from the store. The first release stored none."""
        with contextlib.suppress(KeyError):
            about = json.loads((await self.store.resource(self.id, ABOUT, 0)).value)
            self.name, self.settings = self.name or about["name"], about["settings"]
            self.inputs = about.get("inputs", {})

    def rollouts(self, mode: Mode | None = None, step: int | None = None) -> AsyncIterator[Rollout]:
        return scan(self.store, self.id, mode, step)

    async def trajectory(self, rollout: Rollout) -> Trajectory:
        """Its task and its messages hold a reference for each stored image."""
        return await read_trajectory(self.store, rollout, with_images=False)

    async def image(self, reference: str) -> str:
        """The data URL of a stored image. Raises KeyError."""
        url = REFERENCE.fullmatch(reference) and await load_images(self.store, reference)
        if not url or url == reference:
            raise KeyError("no such image")
        return url

    async def state(self) -> RunState:
        """The quick part of `reading`: whether it goes on, and how each rollout then counts."""
        return await read_state(self.store, self.id, self.settings, self.folder)

    async def reading(self) -> RunStatus:
        """Its state, its counts, its scores and its diagnosis, as `agl status` shows them."""
        store, folder, now = self.store, self.folder, await self.state()
        history, options = await store.metrics(self.id), now.options
        kept = folder.checkpoints.steps() if folder else None
        best = best_step(history, kept)
        validation = await first_and_last(store, self.id, history, options)
        return RunStatus(
            state=now.state,
            since=now.since,
            error=now.error,
            counts=await now.count(store, self.id),
            history=history,
            validation=validation,
            validation_tasks=task_results(validation, options) if validation else [],
            best_step=best,
            best_change=await gain_of_best(store, self.id, history, options, best),
            evaluations=await self._evaluations(now),
            kept_steps=kept,
            checkpoints=[str(folder.checkpoints.folder(n)) for n in kept or ()] if folder else [],
            diagnosis=await diagnose(store, self.id, history, self.settings),
            agreement=await agreement(store, self.id, self.settings),
            is_hosted=now.is_hosted,
        )

    async def _evaluations(self, now: RunState) -> list[evaluations.Evaluation]:
        store, found = self.store, []
        if not now.evaluations or now.evaluations[0][0].about["step"]:
            found = await evaluations.unrecorded(store, self.id, now.options, now.state)
        for number, (record, options) in enumerate(now.evaluations):
            known = self._ended.get(number)
            found.append(known or await evaluations.recorded(store, self.id, record, options))
            if record.state in ("finished", "stopped"):  # one that looks dead may only be silent
                self._ended[number] = found[-1]
        return found
