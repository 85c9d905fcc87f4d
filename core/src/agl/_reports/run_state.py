"""Whether a run goes on, and what follows from that for each of its rollouts and their counts."""

import asyncio
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple, get_args

from agl._contracts.options import parse
from agl._contracts.returns import return_of
from agl._contracts.rollouts import Filter, Rollout, RolloutStatus
from agl._contracts.store import StoreReader
from agl._reports.verdicts import Verdict, VerdictOptions
from agl._storage.activity import EVALUATION, MAIN, Activity, State, read_activities
from agl._storage.run_folder import RunFolder


class RolloutResult(NamedTuple):
    """A rollout as `Counts` counts it, which is not always as the store has it."""

    status: RolloutStatus
    dropped: str | None
    failure: str | None
    reward: float | None
    """Its return."""
    verdict: Verdict | None


@dataclass(frozen=True)
class Counts:
    rollouts: dict[str, int]
    """By status."""
    dropped: dict[str, int]
    """By the reason why they were left out."""
    failures: dict[str, int]
    """By the reason why they failed."""


@dataclass(frozen=True)
class RunState:
    state: State
    since: str | None
    """When it ended or died, in ISO 8601. None while it runs, or if that is not known."""
    error: str | None
    """Why it stopped."""
    is_training: bool
    is_hosted: bool
    """Whether `agl host` recorded it."""
    options: VerdictOptions
    evaluations: list[tuple[Activity, VerdictOptions]]

    @property
    def is_under_way(self) -> bool:
        """A recorded conversation waits for its reward, whether or not its host runs."""
        return self.state == "running" or self.is_hosted

    def options_for(self, rollout: Rollout) -> VerdictOptions:
        """An evaluation has settings of its own."""
        for record, options in self.evaluations if rollout.mode == "eval" else ():
            if rollout.step - record.about["step"] in (0, 1):
                return options
        return self.options

    def result_of(self, rollout: Rollout) -> RolloutResult:
        status, dropped, options = rollout.status, rollout.dropped, self.options_for(rollout)
        if rollout.reason == "reward_failed":
            status = "failed"
        elif not self.is_under_way and status in ("queued", "running"):
            status, dropped = "cancelled", "interrupted"
        elif not self.is_under_way and _is_unused(rollout):
            dropped = "interrupted"
        reward = None if options.awaits_parts(rollout) else return_of(rollout)
        return RolloutResult(status, dropped, rollout.reason, reward, options.verdict(rollout))

    async def count(self, store: StoreReader, run: str) -> Counts:
        """The totals of `result_of`, without reading every rollout."""
        rollouts = dict.fromkeys(get_args(RolloutStatus), 0) | await store.count(run, "status")
        dropped = Counter(await store.count(run, "dropped"))
        failures = await store.count(run, "reason")
        # The store has these as succeeded: their agents finished, and then a reward part failed.
        rollouts["succeeded"] -= failures.get("reward_failed", 0)
        rollouts["failed"] += failures.get("reward_failed", 0)
        if not self.is_under_way:
            left = rollouts["queued"] + rollouts["running"]
            rollouts |= {"queued": 0, "running": 0, "cancelled": rollouts["cancelled"] + left}
            dropped["interrupted"] += left + await _count_unused(store, run)
        return Counts(rollouts, dict((+dropped).most_common()), failures)


def _is_unused(rollout: Rollout) -> bool:
    """A training rollout that succeeded, but that no step has used or dropped."""
    is_counted = rollout.trained or rollout.dropped
    return rollout.mode == "train" and rollout.status == "succeeded" and not is_counted


async def _count_unused(store: StoreReader, run: str) -> int:
    total, after, where = 0, None, Filter("train", status="succeeded")
    while page := await store.scan(run, where, after=after, backwards=True):
        if not (unused := sum(map(_is_unused, page))):
            break
        total, after = total + unused, page[-1].id
    return total


async def read_state(
    store: StoreReader, run: str, settings: Mapping[str, Any], folder: RunFolder | None
) -> RunState:
    was_in_use = await _is_in_use(folder)
    main, records = [await read_activities(store, run, name) for name in (MAIN, EVALUATION)]
    # Before and after, since a run may start or end while its records are read.
    is_in_use = was_in_use or await _is_in_use(folder)
    main, records = ([each.checked(is_in_use) for each in some] for some in (main, records))
    is_hosted = any(each.is_from_use for each in await store.scan(run, Filter("eval", 0), limit=1))
    is_hosted = is_hosted or bool(folder and folder.record.get("hosted"))
    if is_in_use or any(each.state == "running" for each in (*main, *records)):
        activity = Activity("running", 0.0)
    elif main:
        activity = main[0]
    elif records and not await store.scan(run, Filter("train", 1), limit=1):
        activity = records[-1]
    else:
        log = folder and folder.path / "run.log"
        at = log.stat().st_mtime if log and log.is_file() else 0.0
        activity = Activity(await _infer_state(store, run, settings, is_hosted=is_hosted), at)
    ended = datetime.fromtimestamp(activity.at).astimezone().isoformat(timespec="seconds")
    return RunState(
        state=activity.state,
        since=ended if activity.at else None,
        error=activity.error,
        is_training=not is_hosted and any(each.state == "running" for each in main),
        is_hosted=is_hosted,
        options=parse(VerdictOptions, settings),
        evaluations=[(each, parse(VerdictOptions, each.about["settings"])) for each in records],
    )


async def _is_in_use(folder: RunFolder | None) -> bool | None:
    return await asyncio.to_thread(lambda: folder.is_in_use) if folder else None


async def _infer_state(
    store: StoreReader, run: str, settings: Mapping[str, Any], *, is_hosted: bool
) -> State:
    """A store of format 1 or 2 has no record of how its run ended."""
    statuses = await store.count(run, "status")
    if statuses.get("queued") or statuses.get("running"):
        return "stopped" if is_hosted else "dead"
    if history := await store.metrics(run):
        is_whole = max(history) >= (settings.get("steps") or 0)
    else:
        is_whole = not statuses.get("cancelled")
    return "finished" if is_whole else "stopped"
