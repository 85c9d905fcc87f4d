"""Metrics on how a policy goes about its tasks: the tools that it calls, and how it answers."""

from collections import Counter
from collections.abc import Sequence

from agl._contracts.returns import reaches, return_of
from agl._contracts.trajectories import Trajectory

_MOST_TOOLS = 16


class Conduct:
    def __init__(self, success_reward: float) -> None:
        self._success_reward = success_reward
        self._offered: Counter[str] = Counter()
        self._called: Counter[str] = Counter()
        self._replies: Counter[int] = Counter()
        self._successes: Counter[int] = Counter()
        self._tasks = self._rollouts = 0

    def add(self, group: Sequence[Trajectory]) -> None:
        """The rollouts of one task."""
        self._tasks, self._rollouts = self._tasks + 1, self._rollouts + len(group)
        for trajectory in group:
            calls = [call.model_call for call in trajectory.calls]
            replies = [call["choices"][0]["message"] for call in calls]
            offered = {tool["function"]["name"] for call in calls for tool in call["tools"]}
            made = (each for reply in replies for each in reply.get("tool_calls") or ())
            self._offered.update(offered)
            self._called.update(offered & {each["function"]["name"] for each in made})
            if replies and (text := str(replies[-1].get("content") or "").strip()):
                self._replies[hash(text)] += 1
                earned = return_of(trajectory.rollout)
                if earned is not None and reaches(earned, self._success_reward):
                    self._successes[hash(text)] += 1

    def metrics(self) -> dict[str, float]:
        """Shares of rollouts. A tool's is of those to which it was offered."""
        names = sorted(self._offered, key=lambda name: (-self._offered[name], name))
        found = {f"tool/{n}": self._called[n] / self._offered[n] for n in names[:_MOST_TOOLS]}
        if self._tasks > 3 and self._replies:
            ((reply, count),) = self._replies.most_common(1)
            found["commonest_reply"] = count / self._rollouts
            found["commonest_reply_success"] = self._successes[reply] / count
        return found
