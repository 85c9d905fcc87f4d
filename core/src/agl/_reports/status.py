"""A run's status. `agl status`, its `--json` and the dashboard all show this."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from agl._reports.agreement import Agreement
from agl._reports.comparison import Comparison
from agl._reports.diagnosis import Finding
from agl._reports.evaluations import Evaluation
from agl._reports.run_state import Counts
from agl._reports.scores import Change, History, agent_means, margin, standings
from agl._reports.task_results import TaskResult, count_kinds
from agl._storage.activity import State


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
    validation_tasks: list[TaskResult]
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
    is_hosted: bool = False
    """If so, its one evaluation is the conversations that `agl host` recorded."""

    @property
    def step(self) -> int:
        return max(self.history, default=0)

    def summary(self) -> dict[str, Any]:
        """As JSON."""
        history, rewards = self.history, self._means("reward")
        turns, exact = (
            sum(values.get(name, 0) for values in history.values())
            for name in ("later_turns", "exact_turns")
        )
        return {
            "state": self.state,
            "since": self.since,
            "error": self.error,
            "hosted": self.is_hosted,
            "step": self.step,
            **vars(self.counts),
            "training": rewards[:1] + rewards[1:][-1:],
            "validation": self._means("val_reward"),
            "validation_intervals": self._intervals(),
            "best_step": self.best_step,
            "best_change": self.best_change and vars(self.best_change),
            **_scores(self.validation, self.validation_tasks, "before", "after"),
            "evaluations": [
                {name: getattr(each, name) for name in ("model", "baseline", "data", "state")}
                | {"error": each.error}
                | _scores(each.comparison, each.tasks, "baseline_score", "score")
                for each in self.evaluations
            ],
            "agreement": self.agreement and vars(self.agreement),
            "step_control": _step_control(history),
            "exact_continuation": exact / turns if turns else None,
            "checkpoints": self.checkpoints,
            "metrics": dict(history.get(self.step, {})),
            "diagnosis": list(map(vars, self.diagnosis)),
        }

    def _means(self, name: str) -> list[dict[str, Any]]:
        found = self.history.items()
        return [{"step": step, "mean_reward": each[name]} for step, each in found if name in each]

    def _intervals(self) -> list[dict[str, Any]]:
        """Every validation has the same tasks, so the last one's number of units serves for all."""
        if not self.validation or (units := self.validation.after.units) < 2:
            return []
        return [
            {"step": step, "low": each["val_reward"] - room, "high": each["val_reward"] + room}
            for step, each in self.history.items()
            if math.isfinite(room := margin(each.get("val_error", math.nan), units))
        ]


def best_step(history: History, kept: list[int] | None) -> int | None:
    found = standings(history)
    steps = [step for step in found if kept is None or step in (0, *kept)]
    return max(steps, key=found.__getitem__, default=None)


def _step_control(history: History) -> dict[str, Any] | None:
    """The size and the rate of the last step that was measured, and all the undoing so far."""
    if not (steps := [step for step, values in history.items() if "step_kl" in values]):
        return None
    last = history[steps[-1]]
    return {
        "step": steps[-1],
        "step_kl": last["step_kl"],
        "rate_factor": last.get("rate_factor"),
        "steps_undone": round(sum(values.get("steps_undone", 0) for values in history.values())),
    }


def _scores(
    found: Comparison | None, tasks: list[TaskResult], before: str, after: str
) -> dict[str, Any]:
    if not found:
        absent = dict.fromkeys((before, after, "change", "constant", "task_counts"))
        return absent | {"by": {}, "agent_rewards": {}}
    return {
        before: dataclasses.asdict(found.before.score) if found.before and found.is_pair else None,
        after: dataclasses.asdict(found.after.score),
        "change": vars(found.change) if found.change and found.is_pair else None,
        "by": {value: vars(each) for value, each in found.by.items()},
        "constant": found.constant and vars(found.constant),
        "task_counts": count_kinds(tasks) if tasks else None,
        "agent_rewards": agent_means([each.earnings for each in found.after.rollouts]),
    }
