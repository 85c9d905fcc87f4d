"""The metrics that every algorithm gets for free, from the groups of one step."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence

from agl._contracts.options import ReturnOptions
from agl._contracts.returns import are_equal, returns
from agl._contracts.trajectories import Trajectory


def is_equal(group: Sequence[Trajectory], options: ReturnOptions) -> bool:
    """Whether two or more of its rollouts have a return, and none did better than another."""
    values = returns([each.rollout for each in group], options)
    scored = [(t, value) for t, value in zip(group, values, strict=True) if value is not None]
    # A failure ranks below an equal return, and agents' own rewards may cancel in the sum.
    ends = {each.rollout.reward is None for each, _ in scored}
    own = {(call.agent, call.agent_reward) for each in group for call in each.triplets}
    alike = len(ends) == 1 and len(own) == len({agent for agent, _ in own})
    return len(scored) > 1 and alike and are_equal([value for _, value in scored])


class Tally:
    def __init__(self, options: ReturnOptions, success_reward: float) -> None:
        self._options = options
        self._success_reward = success_reward
        self._unsolved: list[float] = []
        """The return of each equal group that fell short of success."""
        self._counts: Counter[str] = Counter()
        self._rewards: list[float] = []
        self._parts: dict[str, list[float]] = defaultdict(list)

    def add(self, group: Sequence[Trajectory]) -> None:
        calls = [call.model_call for each in group for call in each.calls]
        choices = [choice for call in calls for choice in call["choices"]]
        triplets = [triplet for each in group for triplet in each.triplets]
        values = returns([each.rollout for each in group], self._options)
        rewards = [value for value in values if value is not None]
        self._rewards += rewards
        for each in group:
            for name, value in each.rollout.notes.get("rewards", {}).items():
                self._parts[name].append(value)
        equal = is_equal(group, self._options)
        if equal and rewards[0] < self._success_reward:
            self._unsolved.append(rewards[0])
        self._counts.update(
            rollouts=len(group),
            groups=len(rewards) > 1,
            equal_groups=equal,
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
        if unsolved := self._unsolved:
            metrics["unsolved_groups"] = len(unsolved)
            metrics["unsolved_reward"] = statistics.median(unsolved)
        if rewards := sorted(self._rewards):
            metrics["reward"] = statistics.fmean(rewards)
            for percent in (10, 25, 50, 75, 90):
                metrics[f"reward_p{percent}"] = rewards[len(rewards) * percent // 100]
        return metrics
