"""A run in a store, for a plugin that shows or exports it."""

import contextlib
import json
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from agl._contracts.images import REFERENCE, load_images
from agl._contracts.options import ScoreOptions, parse
from agl._contracts.rollouts import ABOUT, Filter, Mode, Rollout
from agl._contracts.store import Store
from agl._contracts.trajectories import Trajectory
from agl._contracts.triplets import read_trajectory
from agl._reports import evaluations
from agl._reports.agreement import agreement
from agl._reports.comparison import first_and_last, gain_of_best
from agl._reports.diagnosis import diagnose
from agl._reports.run_contents import opened
from agl._reports.status import RunStatus, best_step, count
from agl._storage.activity import EVALUATION, MAIN, Activity, read_activities
from agl._storage.run_folder import RunFolder
from agl._storage.scanning import scan


@dataclass
class StoredRun:
    store: Store
    id: str
    name: str = ""
    settings: Mapping[str, Any] = field(default_factory=dict)
    folder: RunFolder | None = None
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
        """Fills in `settings` and `name` from the store. The first release stored neither."""
        with contextlib.suppress(KeyError):
            about = json.loads((await self.store.resource(self.id, ABOUT, 0)).value)
            self.name, self.settings = (
                self.name or about["name"],
                self.settings or about["settings"],
            )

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

    async def reading(self) -> RunStatus:
        """Its state, its counts, its scores and its diagnosis, as `agl status` shows them."""
        store, folder = self.store, self.folder
        activity, records = await self._activities()
        history, options = await store.metrics(self.id), parse(ScoreOptions, self.settings)
        found = []
        if not records or records[0].about["step"]:
            found = await evaluations.unrecorded(store, self.id, options, activity.state)
        # A recorded conversation waits for its reward, whether or not its host runs.
        is_hosted = any(each.comparison.after.rollouts[0].is_from_use for each in found)
        for number, record in enumerate(records):
            known = self._ended.get(number) or await evaluations.recorded(store, self.id, record)
            found.append(known)
            if record.state != "running":
                self._ended[number] = known
        is_running, kept = activity.state == "running", folder and folder.checkpoints.steps()
        ended = datetime.fromtimestamp(activity.at).astimezone().isoformat(timespec="seconds")
        best = best_step(history, kept if folder else None)
        return RunStatus(
            state=activity.state,
            since=ended if activity.at and not is_running else None,
            error=activity.error,
            counts=await count(store, self.id, is_under_way=is_running or is_hosted),
            history=history,
            validation=await first_and_last(store, self.id, history, options),
            best_step=best,
            best_change=await gain_of_best(store, self.id, history, options, best),
            evaluations=found,
            kept_steps=kept if folder else None,
            checkpoints=[str(folder.checkpoints.folder(n)) for n in kept or ()] if folder else [],
            diagnosis=await diagnose(store, self.id, history, self.settings),
            agreement=await agreement(store, self.id, self.settings),
        )

    async def _activities(self) -> tuple[Activity, list[Activity]]:
        """The activity that gives the run its state, and the activity of each evaluation."""
        was_in_use = self.folder.is_in_use if self.folder else None
        main, records = [await read_activities(self.store, self.id, n) for n in (MAIN, EVALUATION)]
        # Before and after, since a run may start or end while its records are read.
        is_in_use = was_in_use or (self.folder.is_in_use if self.folder else None)
        main, records = ([each.checked(is_in_use) for each in some] for some in (main, records))
        if is_in_use or any(each.state == "running" for each in (*main, *records)):
            return Activity("running", 0.0), records
        is_training = await self.store.scan(self.id, Filter("train", 1), limit=1)
        known = main or ([] if is_training else records[-1:])
        return known[0] if known else await self._infer_activity(), records

    async def _infer_activity(self) -> Activity:
        """A store of format 1 or 2 has no record of how its run ended."""
        log = self.folder and self.folder.path / "run.log"
        at = log.stat().st_mtime if log and log.is_file() else 0.0
        statuses = await self.store.count(self.id, "status")
        if statuses.get("queued") or statuses.get("running"):
            is_hosted = self.folder and self.folder.record.get("hosted")
            return Activity("stopped" if is_hosted else "dead", at)
        if history := await self.store.metrics(self.id):
            is_whole = max(history) >= (self.settings.get("steps") or 0)
        else:
            is_whole = not statuses.get("cancelled")
        return Activity("finished" if is_whole else "stopped", at)
