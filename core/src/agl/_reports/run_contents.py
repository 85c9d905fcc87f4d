"""Opens a run folder, and reads its rollouts and their calls."""

import contextlib
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from agl._contracts.errors import AGLError, UsageError
from agl._contracts.images import references_in
from agl._contracts.rollouts import Mode
from agl._contracts.store import Store
from agl._contracts.trajectories import Trajectory
from agl._contracts.triplets import read_trajectory
from agl._storage.activity import EVALUATION
from agl._storage.opening import open_store
from agl._storage.run_folder import RunFolder
from agl._storage.scanning import scan


async def check_store(folder: RunFolder, store: Store) -> None:
    """An emptied or replaced store would give figures as if the run had done nothing."""
    if not folder.record.get("started"):
        return
    for name in ("llm", EVALUATION):
        with contextlib.suppress(KeyError):
            await store.resource(folder.id, name, 0)
            return
    fix = "restore it, or start a new --run"
    raise UsageError(f"{folder.path}: its store holds nothing of this run; {fix}")


@contextlib.asynccontextmanager
async def opened(path: Path) -> AsyncIterator[tuple[RunFolder, Store]]:
    folder = RunFolder.existing(path)
    folder.check_whole()
    store = await open_store(folder.store_url)
    try:
        await check_store(folder, store)
        yield folder, store
    finally:
        await store.close()


async def read_run(path: Path) -> list[Trajectory]:
    """Every rollout in a run folder, in the order asked for."""
    async with opened(path) as (folder, store):
        return [await read_trajectory(store, rollout) async for rollout in scan(store, folder.id)]


async def counted(
    store: Store, run: str, mode: Mode | None, step: int | None
) -> AsyncIterator[Trajectory]:
    """The rollouts that succeeded or were trained on."""
    async for rollout in scan(store, run, mode, step):
        counts = rollout.status == "succeeded" or rollout.trained
        if counts and rollout.dropped != "interrupted":
            yield await read_trajectory(store, rollout, with_images=False)


async def triplets(
    path: Path, mode: Mode | None, step: int | None, images: Path | None = None
) -> AsyncIterator[dict[str, Any]]:
    """The calls of each rollout that counts. Raises at the end if some had no token ids.

    The images that they refer to are written to the folder `images`.
    """
    unusable, why = 0, ""
    async with opened(path) as (folder, store):
        async for trajectory in counted(store, folder.id, mode, step):
            if errors := trajectory.token_errors:
                unusable, why = unusable + len(errors), errors[0]
            keys = ("task", "mode", "step", "group", "dropped")
            about = {key: getattr(trajectory.rollout, key) for key in keys}
            if images:
                shown = [about["task"], *(each.images for each in trajectory.triplets)]
                await _write_images(store, shown, images)
            for triplet in trajectory.triplets:
                yield vars(triplet) | about
    if unusable:
        raise AGLError(f"{unusable} calls have no triplet: {why}")


async def _write_images(store: Store, value: Any, folder: Path) -> None:
    for reference, digest, kind in references_in(value):
        try:
            if not (path := folder / f"{digest}.{kind}").exists():
                folder.mkdir(parents=True, exist_ok=True)
                path.write_bytes(await store.image(digest))
        except OSError as error:
            raise UsageError(f"{folder}: cannot be written ({error.strerror})") from None
        except KeyError:
            raise AGLError(f"the run's store lacks {reference}") from None
