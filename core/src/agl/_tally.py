"""The metrics that every algorithm gets for free, from the groups of one step."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence

from agl._types import Trajectory


class Tally:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._rewards: list[float] = []
        self._parts: dict[str, list[float]] = defaultdict(list)

    def add(self, group: Sequence[Trajectory]) -> None:
        calls = [call.attributes for each in group for call in each.calls]
        choices = [choice for call in calls for choice in call["choices"]]
        triplets = [triplet for each in group for triplet in each.triplets]
        rewards = [each.rollout.reward for each in group if each.rollout.reward is not None]
        self._rewards += rewards
        for each in group:
            for name, value in each.rollout.notes.get("rewards", {}).items():
                self._parts[name].append(value)
        earned = rewards + [t.reward for t in triplets if t.reward is not None]
        compared = len(rewards) > 1
        self._counts.update(
            rollouts=len(group),
            groups=compared,
            equal_groups=compared and math.isclose(min(earned), max(earned), rel_tol=1e-12),
            calls=len(calls),
            response_tokens=sum(call["completion_tokens"] for call in calls),
            truncated=sum(call["choices"][0]["finish_reason"] == "length" for call in calls),
            tool_replies=sum(bool(choice["message"].get("tool_calls")) for choice in choices),
            unparsed_tool_replies=sum(choice.get("unparsed", False) for choice in choices),
            later_turns=sum(triplet.continues is not None for triplet in triplets),
            exact_turns=sum(triplet.continues is True for triplet in triplets),
        )

    def metrics(self) -> dict[str, float]:
        metrics = {name: float(count) for name, count in self._counts.items()}
        metrics |= {f"reward/{name}": statistics.fmean(v) for name, v in self._parts.items()}
        if rewards := sorted(self._rewards):
            metrics["reward"] = statistics.fmean(rewards)
            for percent in (10, 25, 50, 75, 90):
                metrics[f"reward_p{percent}"] = rewards[len(rewards) * percent // 100]
        return metrics
