"""The metrics that every algorithm gets for free, from the groups of one step."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence

from agl._contracts.earnings import Earnings
from agl._contracts.options import ReturnOptions
from agl._contracts.returns import rank, reaches
from agl._contracts.trajectories import Trajectory
from agl._reports.conduct import Conduct
from agl._reports.scores import agent_means


class StepMetrics:
    def __init__(self, options: ReturnOptions, success_reward: float) -> None:
        self._options = options
        self._success_reward = success_reward
        self._counts: Counter[str] = Counter()
        self._conduct = Conduct(success_reward)
        self._sample: list[Earnings] = []
        self._flat: list[Earnings] = []
        """One rollout's earnings from each group with equal rewards."""

    def add(self, group: Sequence[Trajectory], probe: int, *, is_flat: bool) -> None:
        """The mean reward uses the first `probe` only. The rest ran only if those differed."""
        calls = [call.model_call for each in group for call in each.calls]
        choices = [choice for call in calls for choice in call["choices"]]
        triplets = [triplet for each in group for triplet in each.triplets]
        earned = [each.rollout.earnings for each in group]
        counted = [each for each in earned if rank(each, self._options, 0.0) is not None]
        self._sample += earned[:probe]
        self._conduct.add(group[:probe])
        self._flat += counted[:1] if is_flat else []
        self._counts.update(
            rollouts=len(group),
            groups=len(counted) > 1,
            equal_groups=is_flat and len(counted) > 1,
            calls=len(calls),
            response_tokens=sum(call["completion_tokens"] for call in calls),
            truncated=sum(call["choices"][0]["finish_reason"] == "length" for call in calls),
            tool_replies=sum(bool(choice["message"].get("tool_calls")) for choice in choices),
            unparsed_tool_replies=sum(choice.get("unparsed", False) for choice in choices),
            later_turns=sum(triplet.continues is not None for triplet in triplets),
            exact_turns=sum(triplet.continues is True for triplet in triplets),
        )

    def metrics(self, floor: float) -> dict[str, float]:
        """`floor` is what a failure counts as."""
        metrics = {name: float(count) for name, count in self._counts.items()}
        metrics |= self._conduct.metrics()
        parts: dict[str, list[float]] = defaultdict(list)
        for earned in self._sample:
            for name, value in earned.parts.items():
                parts[name].append(value)
        metrics |= {f"reward/{name}": statistics.fmean(values) for name, values in parts.items()}
        metrics |= {f"agent_reward/{name}": v for name, v in agent_means(self._sample).items()}
        levels = self._ranked(self._flat, floor)
        if unsolved := [level for level in levels if not reaches(level, self._success_reward)]:
            metrics["unsolved_groups"] = len(unsolved)
            metrics["unsolved_reward"] = statistics.median(unsolved)
        if rewards := self._ranked(self._sample, floor):
            metrics["reward"] = statistics.fmean(rewards)
            for percent in (10, 25, 50, 75, 90):
                metrics[f"reward_p{percent}"] = rewards[len(rewards) * percent // 100]
        return metrics

    def _ranked(self, earned: Sequence[Earnings], floor: float) -> list[float]:
        values = (rank(each, self._options, floor) for each in earned)
        return sorted(value for value in values if value is not None)
