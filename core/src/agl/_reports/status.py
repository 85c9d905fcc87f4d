"""A run's status. `agl status`, its `--json` and the dashboard all show this."""

import dataclasses
from collections import Counter
from dataclasses import dataclass
from typing import Any, get_args

from agl._contracts.rollouts import Filter, RolloutStatus
from agl._contracts.store import StoreReader
from agl._reports.agreement import Agreement
from agl._reports.comparison import Comparison
from agl._reports.diagnosis import Finding
from agl._reports.evaluations import Evaluation
from agl._reports.scores import Change, History, standings
from agl._storage.activity import State


@dataclass(frozen=True)
class Counts:
    rollouts: dict[str, int]
    """By status."""
    dropped: dict[str, int]
    """By the reason why they were left out."""
    failures: dict[str, int]
    """By the reason why they failed."""


@dataclass(frozen=True)
class RunStatus:
    state: State
    since: str | None
    """When it ended or died, in ISO 8601. None while it runs, or if that is not known."""
    error: str | None
    """Why it stopped."""
    counts: Counts
    history: History
    validation: Comparison | None
    """The first validation compared with the last."""
    best_step: int | None
    """The kept checkpoint with the best validation. 0 is the model that the run began with."""
    best_change: Change | None
    """Its gain, with an interval that allows for having picked it."""
    evaluations: list[Evaluation]
    kept_steps: list[int] | None
    """The steps that have a checkpoint. None if the run's folder is not available."""
    checkpoints: list[str]
    diagnosis: list[Finding]
    agreement: Agreement | None = None
    """Of the judge with people's scores."""

    @property
    def step(self) -> int:
        return max(self.history, default=0)

    def summary(self) -> dict[str, Any]:
        """As JSON."""
        history = self.history
        turns, exact = (
            sum(values.get(name, 0) for values in history.values())
            for name in ("later_turns", "exact_turns")
        )
        return {
            "state": self.state,
            "since": self.since,
            "error": self.error,
            "step": self.step,
            **vars(self.counts),
            "validation": [
                {"step": step, "mean_reward": values["val_reward"]}
                for step, values in history.items()
                if "val_reward" in values
            ],
            "best_step": self.best_step,
            "best_change": self.best_change and vars(self.best_change),
            **_scores(self.validation, "before", "after"),
            "evaluations": [
                {name: getattr(each, name) for name in ("model", "baseline", "data", "state")}
                | _scores(each.comparison, "baseline_score", "score")
                for each in self.evaluations
            ],
            "agreement": self.agreement and vars(self.agreement),
            "exact_continuation": exact / turns if turns else None,
            "checkpoints": self.checkpoints,
            "metrics": dict(history.get(self.step, {})),
            "diagnosis": list(map(vars, self.diagnosis)),
        }


def best_step(history: History, kept: list[int] | None) -> int | None:
    found = standings(history)
    steps = [step for step in found if kept is None or step in (0, *kept)]
    return max(steps, key=found.__getitem__, default=None)


async def count(store: StoreReader, run: str, *, is_under_way: bool) -> Counts:
    """What a run left unfinished when it stopped or died counts as interrupted."""
    rollouts = dict.fromkeys(get_args(RolloutStatus), 0) | await store.count(run, "status")
    dropped, failures = Counter(await store.count(run, "dropped")), await store.count(run, "reason")
    # The store has these as succeeded: their agents finished, and then a reward part failed.
    rollouts["succeeded"] -= failures.get("reward_failed", 0)
    rollouts["failed"] += failures.get("reward_failed", 0)
    if not is_under_way:
        left = rollouts["queued"] + rollouts["running"]
        rollouts |= {"queued": 0, "running": 0, "cancelled": rollouts["cancelled"] + left}
        dropped["interrupted"] += left + await _never_used(store, run)
    return Counts(rollouts, dict((+dropped).most_common()), failures)


async def _never_used(store: StoreReader, run: str) -> int:
    """Counts the training rollouts that succeeded, but that no step used or dropped."""
    total, after, where = 0, None, Filter("train", status="succeeded")
    while page := await store.scan(run, where, after=after, backwards=True):
        if not (unused := sum(not (each.trained or each.dropped) for each in page)):
            break
        total, after = total + unused, page[-1].id
    return total


def _scores(found: Comparison | None, before: str, after: str) -> dict[str, Any]:
    if not found:
        return dict.fromkeys((before, after, "change", "constant")) | {"by": {}}
    is_pair = found.before and found.before.step != found.after.step
    return {
        before: dataclasses.asdict(found.before.score) if found.before and is_pair else None,
        after: dataclasses.asdict(found.after.score),
        "change": vars(found.change) if found.change and is_pair else None,
        "by": {value: vars(each) for value, each in found.by.items()},
        "constant": found.constant and vars(found.constant),
    }
