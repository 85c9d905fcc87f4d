"""Why a run is not learning, from its metrics."""

import logging
import math
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from agl._contracts.store import StoreReader
from agl._reports.scores import History
from agl._reports.typical_replies import typical_replies

logger = logging.getLogger("agl")

_SMALLER_STEPS = "smaller steps (a lower target_kl or learning_rate)"
_RECENT = 5
_KEPT_STEPS = 200  # steps, besides the first ones and the validations


@dataclass(frozen=True)
class Finding:
    name: str
    evidence: str
    advice: str


def _series(history: History, name: str) -> list[tuple[int, float]]:
    return [(step, m[name]) for step, m in history.items() if not math.isnan(m.get(name, math.nan))]


def _values(history: History, name: str) -> list[float]:
    return [value for _, value in _series(history, name)]


def _first_and_last_means(values: list[float]) -> tuple[float, float]:
    """Over the first and the last few values. The two windows do not overlap."""
    size = max(1, min(_RECENT, len(values) // 3))
    return statistics.fmean(values[:size]), statistics.fmean(values[-size:])


def _recent(history: History, part: str, whole: str) -> tuple[int, int]:
    count, total = (round(sum(_values(history, name)[-_RECENT:])) for name in (part, whole))
    return count, total


def _has_improved(history: History) -> bool:
    """If so, low entropy and equal rewards are normal: the policy has learnt its task."""
    if len(rewards := _values(history, "reward")) < 2:
        return False
    first, last = _first_and_last_means(rewards)
    spreads = zip(_values(history, "reward_p10"), _values(history, "reward_p90"), strict=True)
    return last - first > 0.2 * max((high - low for low, high in spreads), default=0)


def _stalled(history: History) -> tuple[str, str] | None:
    """The reward has stuck at a partial score: above the lowest, and below success_reward."""
    recent = [metrics for metrics in history.values() if "groups" in metrics][-_RECENT:]
    unsolved, groups = (sum(m.get(n, 0) for m in recent) for n in ("unsolved_groups", "groups"))
    if groups < 10 or unsolved < 0.7 * groups:
        return None
    level = statistics.median(m["unsolved_reward"] for m in recent if "unsolved_reward" in m)
    if level <= min([0.0, *_values(history, "reward_p10")]):
        return None
    return (
        f"the reward has stalled at {level:.3g}, below success_reward: in {unsolved:.0f} of the "
        f"last {groups:.0f} groups every rollout got the same",
        "if such replies game the reward, make it stricter, and start again; else give a "
        "reference, or raise temperature",
    )


def _wasted(history: History) -> tuple[str, str] | None:
    """A healthy run on a hard task begins so too, until its first successes spread."""
    wasted, tokens = _recent(history, "wasted_tokens", "response_tokens")
    if sum(_values(history, "groups")) < 150 or wasted < 0.75 * tokens or not wasted:
        return None
    if _has_improved(history):
        return None
    return (
        f"{min(wasted, tokens)} of the last {tokens} sampled tokens were in groups of equal "
        "reward, which teach nothing",
        "give a reference or partial credit, raise refill, or mix in easier or harder tasks",
    )


def _equal_rewards(history: History) -> tuple[str, str] | None:
    equal, groups = _recent(history, "equal_groups", "groups")
    if groups < 10 or equal < 0.9 * groups or _has_improved(history):
        return None
    return (
        f"in {equal} of the last {groups} groups every rollout got the same reward",
        "raise temperature or group_size, give partial credit, or mix in easier or harder tasks",
    )


def _judge_ties(history: History) -> tuple[str, str] | None:
    equal, groups = _recent(history, "equal_groups", "groups")
    if groups < 10 or equal < 0.9 * groups:
        return None
    return (
        f"in {equal} of the last {groups} groups the judge preferred no rollout in both orders",
        "if the replies differ, use a stronger judge, or say more exactly what a good answer is",
    )


def _cut_off(history: History, success_reward: float) -> tuple[str, str] | None:
    cut, calls = _recent(history, "truncated", "calls")
    if calls < 20 or cut < 0.5 * calls:
        return None
    # An agent may want only a reply's first words. Then some do better, and soon more do.
    best = _values(history, "reward_p90")
    has_signal = max(best, default=-math.inf) >= success_reward or any(_values(history, "trained"))
    is_early = len(best) < 4 and has_signal
    if is_early or _has_improved(history):
        return None
    return (
        f"{cut} of the last {calls} replies were cut off at their token limit",
        "raise max_tokens, or the agent's own limit, or ask for shorter replies",
    )


def _broken_tool_calls(history: History) -> tuple[str, str] | None:
    """A step that was too large can cost a model its format, and with that every reward."""
    counts = [
        (step, round(broken), round(tried))
        for step, broken in _series(history, "unparsed_tool_replies")
        if (tried := broken + history[step].get("tool_replies", 0)) >= 10
    ]
    healthy = [step for step, broken, tried in counts if broken <= 0.1 * tried]
    if not healthy:
        return None
    step, broken, tried = counts[-1]
    if broken < 0.5 * tried:
        return None
    return (
        f"{broken} of the {tried} replies that tried a tool call in step {step} did not parse, "
        f"though nearly all parsed in step {healthy[-1]}",
        f"start again with {_SMALLER_STEPS}",
    )


def _entropy_collapse(history: History) -> tuple[str, str] | None:
    if len(entropies := _values(history, "entropy")) < 3 or _has_improved(history):
        return None
    first, last = max(entropies[:_RECENT]), _first_and_last_means(entropies)[1]
    if last >= 0.1 * first:
        return None
    return (
        f"entropy fell from {first:.3f} to {last:.3f} nats a token, and the reward has not risen",
        f"take {_SMALLER_STEPS}, or set entropy_coef=0.01",
    )


def _kl_spike(history: History) -> tuple[str, str] | None:
    if not (moves := _series(history, "step_kl")):
        return None
    step, largest = max(moves[-2 * _RECENT :], key=lambda move: move[1])
    others = [value for at, value in moves if at != step]
    if largest < 1.0:
        return None
    usual = f", against a median of {statistics.median(others):.3f}" if others else ""
    return (
        f"step {step} moved the policy by {largest:.2f} nats a token{usual}",
        f"take {_SMALLER_STEPS}, or set kl_coef=0.05",
    )


def _disagreement(history: History) -> tuple[str, str] | None:
    gaps = _values(history, "logprob_gap")[-_RECENT:]
    if not gaps or (gap := statistics.median(gaps)) < 0.05:
        return None
    return (
        f"the sampler and the trainer differ by {gap:.3f} nats a token on the same weights",
        "set precision=float32, and check that both load the same model",
    )


def _overfitting(history: History) -> tuple[str, str] | None:
    if len(scores := _series(history, "val_reward")) < 2:
        return None
    (best_step, best), (step, last) = max(scores, key=lambda each: each[1]), scores[-1]
    since = {at: metrics for at, metrics in history.items() if best_step <= at <= step}
    if len(rewards := _values(since, "reward")) < 3 or not _has_improved(since):
        return None
    noise = math.hypot(*(history[at].get("val_error", 0.0) for at in (best_step, step)))
    if best - last <= 2 * noise:
        return None
    first, latest = _first_and_last_means(rewards)
    return (
        f"since step {best_step} the training reward rose from {first:.3f} to {latest:.3f}, "
        f"while validation fell from {best:.3f} to {last:.3f}",
        "set patience=2, add training tasks, and check that the reward cannot be gamed",
    )


def _names(history: History, prefix: str) -> list[str]:
    return sorted({name for m in history.values() for name in m if name.startswith(prefix)})


def _abandoned_tool(history: History) -> tuple[str, str] | None:
    """Validation comes first: greedy replies may drop a tool that sampled ones still try."""
    for prefix, where, fewest in (("val_tool/", "validation", 2), ("tool/", "training", 6)):
        for name in _names(history, prefix):
            if len(shares := _values(history, name)) < fewest:
                continue
            first, last = _first_and_last_means(shares)
            first, last = (shares[0], shares[-1]) if where == "validation" else (first, last)
            if first >= 0.3 and last <= 0.2 * first:
                return (
                    f"the policy has abandoned the tool {name.removeprefix(prefix)!r}: "
                    f"{first:.0%} of {where} rollouts called it at first, and {last:.0%} do now",
                    "if the tool matters, reward its use, or add tasks that cannot be done without",
                )
    return None


def _same_reply(history: History) -> tuple[str, str] | None:
    """One reply to every task is fine only where it is right."""
    if len(shares := _values(history, "commonest_reply")) < 3:
        return None
    first, last = shares[0], _first_and_last_means(shares)[1]
    right = _first_and_last_means(_values(history, "commonest_reply_success"))[1]
    if last < 0.9 or first > 0.75 or right > 0.9:
        return None
    return (
        f"{last:.0%} of rollouts now end in the same reply whatever the task, against {first:.0%} "
        f"at first, and it succeeds on {right:.0%}",
        f"balance the answers in the training data, give a reference, or take {_SMALLER_STEPS}",
    )


def _falling_part(history: History, weights: Mapping[str, float]) -> tuple[str, str] | None:
    if len(rewards := _values(history, "reward")) < 6 or not _has_improved(history):
        return None
    for name, weight in weights.items():
        if len(values := _values(history, f"reward/{name}")) < 6:
            continue
        (first, last), size = _first_and_last_means(values), min(_RECENT, len(values) // 3)
        noise = math.hypot(*map(statistics.stdev, (values[:size], values[-size:]))) / size**0.5
        # A part of weight 0 is there to be watched, and higher is taken to be better.
        if (first - last) * math.copysign(1, weight) > max(3 * noise, 0.1 * abs(first)):
            before, after = _first_and_last_means(rewards)
            return (
                f"the reward rose from {before:.3f} to {after:.3f}, while its part {name} got "
                f"worse, from {first:.3f} to {last:.3f}",
                "if that part is what you care for, raise its weight, and start again",
            )
    return None


_CHECKS: dict[str, Callable[[History], tuple[str, str] | None]] = {
    "broken_tool_calls": _broken_tool_calls,
    "abandoned_tool": _abandoned_tool,
    "same_reply": _same_reply,
    "stalled": _stalled,
    "equal_rewards": _equal_rewards,
    "wasted": _wasted,
    "entropy_collapse": _entropy_collapse,
    "kl_spike": _kl_spike,
    "disagreement": _disagreement,
    "overfitting": _overfitting,
}
# A cause hides its symptoms, whose advice would mislead.
_EXPLAINS = {
    "broken_tool_calls": ("equal_rewards", "wasted", "abandoned_tool", "same_reply"),
    "same_reply": ("equal_rewards", "wasted"),
    "stalled": ("equal_rewards", "wasted", "cut_off", "same_reply"),
    "equal_rewards": ("wasted",),
    "judge_ties": ("equal_rewards", "wasted"),
}


async def diagnose(
    store: StoreReader, run: str, history: History, settings: Mapping[str, Any]
) -> list[Finding]:
    weights = {part["name"]: part["weight"] for part in settings.get("rewards", ())}
    checks = _CHECKS | {
        "cut_off": lambda history: _cut_off(history, settings.get("success_reward", 1.0)),
        "falling_part": lambda history: _falling_part(history, weights),
    }
    if settings.get("judge"):  # a group's mean is then always 0.5, which is no stall
        checks = {name: check for name, check in checks.items() if name != "stalled"}
        checks["judge_ties"] = _judge_ties
    found = {name: each for name, check in checks.items() if (each := check(history))}
    if "stalled" in found:
        (evidence, advice), step = found["stalled"], _series(history, "unsolved_groups")[-1][0]
        if quotes := await typical_replies(store, run, step):
            found["stalled"] = f"{evidence}, with replies such as {' and '.join(quotes)}", advice
    hidden = {symptom for name in found for symptom in _EXPLAINS.get(name, ())}
    return [Finding(name, *each) for name, each in found.items() if name not in hidden]


class DiagnosisLogger:
    """Logs each finding when it first holds."""

    def __init__(self, store: StoreReader, run: str, settings: Mapping[str, Any]) -> None:
        self._settings = settings
        self._store = store
        self._run = run
        self._history: dict[int, Mapping[str, float]] = {}
        self._holding: set[str] = set()

    def revise(self, step: int, metrics: Mapping[str, float]) -> None:
        if step in self._history:
            self._history[step] = {**self._history[step], **metrics}

    async def note(self, step: int, metrics: Mapping[str, float]) -> None:
        self._history = self._history or dict(await self._store.metrics(self._run))
        self._history[step] = {**self._history.get(step, {}), **metrics}
        if (old := step - _KEPT_STEPS) > _RECENT and "val_reward" not in self._history.get(old, {}):
            self._history.pop(old, None)  # or each step would take longer than the last
        findings = await diagnose(self._store, self._run, self._history, self._settings)
        for each in findings:
            if each.name not in self._holding:
                logger.warning("Diagnosis %s: %s. Try: %s.", each.name, each.evidence, each.advice)
        self._holding = {each.name for each in findings}
