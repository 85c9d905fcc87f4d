"""The likeliest reasons why a run has ended with no clear gain."""

import statistics
from collections.abc import Mapping
from typing import Any

from agl._reports.diagnosis import Finding
from agl._reports.scores import Change, History
from agl._reports.status import RunStatus

_ENOUGH_STEPS = 50


def why_no_gain(status: RunStatus, settings: Mapping[str, Any]) -> list[Finding]:
    """The diagnosis, or else one reason that is too weak to warn of while a run goes on."""
    change = status.validation and status.validation.change
    if not change or change.low > 0:
        return []
    history, success_reward = status.history, settings.get("success_reward", 1.0)
    reason = (
        (None if settings.get("judge") else _rare_success(history, success_reward))
        or _no_better_prompt(history)
        or _few_steps(history)
        or _few_held_out(change)
    )
    return status.diagnosis or ([reason] if reason else [])


def _total(history: History, name: str) -> int:
    return round(sum(metrics.get(name, 0) for metrics in history.values()))


def _rare_success(history: History, success_reward: float) -> Finding | None:
    unsolved, groups = _total(history, "unsolved_groups"), _total(history, "groups")
    best = [metrics["reward_p90"] for metrics in history.values() if "reward_p90" in metrics]
    if unsolved <= groups / 2 or not best or statistics.median(best) >= success_reward:
        return None
    return Finding(
        "rare_success",
        f"the model seldom succeeds: in {unsolved} of {groups} groups every rollout failed alike",
        "give a reference, easier tasks or a stronger model",
    )


def _no_better_prompt(history: History) -> Finding | None:
    if len({each["best_reward"] for each in history.values() if "best_reward" in each}) != 1:
        return None
    return Finding(
        "no_better_prompt",
        f"in {max(history)} steps no prompt beat the first on the training tasks",
        "use a stronger critic, give feedback with each reward, or take more steps",
    )


def _few_steps(history: History) -> Finding | None:
    if not (trained := _total(history, "trained")) or max(history) >= _ENOUGH_STEPS:
        return None
    return Finding(
        "few_steps",
        f"it has learnt from only {trained} rollouts",
        "repeat the command with more --minutes or --steps, and it goes on from here",
    )


def _few_held_out(change: Change) -> Finding | None:
    if change.difference <= 0:
        return None
    return Finding(
        "few_held_out",
        f"the held-out tasks can show only a gain above {change.difference - change.low:.3f}",
        "score more tasks, with agl eval and --baseline",
    )
