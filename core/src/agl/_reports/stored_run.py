"""A run in a store, for a plugin that shows or exports it."""

import contextlib
import json
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from agl._contracts.images import REFERENCE, restore
from agl._contracts.rollouts import ABOUT, Mode, Rollout
from agl._contracts.store import Store
from agl._contracts.trajectories import Trajectory
from agl._contracts.triplets import read_trajectory
from agl._reports import comparison, diagnosis
from agl._reports.reading import opened
from agl._storage.scanning import scan


@dataclass
class StoredRun:
    store: Store
    id: str
    name: str = ""
    settings: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, path: Path) -> AsyncIterator["StoredRun"]:
        """The run in this folder. It may be running."""
        async with opened(path) as (folder, store):
            run = cls(store, folder.id, path.resolve().name, folder.record.get("settings", {}))
            await run.read_settings()
            yield run

    async def read_settings(self) -> None:
        """And its name, if it has none. The first release stored neither."""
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
        """Its data URL. Raises KeyError."""
        url = await restore(self.store, reference) if REFERENCE.fullmatch(reference) else reference
        if url == reference:
            raise KeyError("no such image")
        return url

    async def compare(self) -> comparison.Comparison | None:
        """Its first validation and its last, or an evaluation's baseline and model."""
        return await comparison.compare(self.store, self.id, self.settings)

    async def diagnose(self, history: diagnosis.History) -> list[diagnosis.Finding]:
        """Why it is not learning, given its metrics by step."""
        return await diagnosis.diagnose(self.store, self.id, history)
