"""Metrics on how a policy goes about its tasks: the tools that it calls, and how it answers."""

from collections import Counter
from collections.abc import Sequence

from agl._contracts.trajectories import Trajectory

_MOST_TOOLS = 16


class Conduct:
    def __init__(self) -> None:
        self._offered: Counter[str] = Counter()
        self._called: Counter[str] = Counter()
        self._replies: Counter[int] = Counter()
        self._tasks = 0

    def add(self, group: Sequence[Trajectory]) -> None:
        """The rollouts of one task."""
        self._tasks += 1
        for trajectory in group:
            calls = [call.model_call for call in trajectory.calls]
            replies = [call["choices"][0]["message"] for call in calls]
            offered = {tool["function"]["name"] for call in calls for tool in call["tools"]}
            made = (each for reply in replies for each in reply.get("tool_calls") or ())
            self._offered.update(offered)
            self._called.update(offered & {each["function"]["name"] for each in made})
            if replies and (text := str(replies[-1].get("content") or "").strip()):
                self._replies[hash(text)] += 1

    def metrics(self) -> dict[str, float]:
        """Each is a share of rollouts: of those that were offered a tool, or that ended in text."""
        names = sorted(self._offered, key=lambda name: (-self._offered[name], name))
        found = {f"tool/{n}": self._called[n] / self._offered[n] for n in names[:_MOST_TOOLS]}
        if self._tasks > 3 and self._replies:
            found["commonest_reply"] = max(self._replies.values()) / self._replies.total()
        return found
