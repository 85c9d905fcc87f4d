"""How an agent went about its tasks, besides what it scored."""

import json
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from agl._types import Trajectory


@dataclass(frozen=True)
class Behaviour:
    """Means over all rollouts, failed ones included."""

    success_rate: float
    mean_turns: float
    valid_tool_calls: float | None
    """The share that name an offered tool, with JSON arguments that hold those it requires."""
    prompt_tokens: float
    completion_tokens: float
    latency: float | None
    """Seconds for a rollout, while the others run too."""


def behaviour(trajectories: Sequence[Trajectory], success_reward: float) -> Behaviour:
    count = len(trajectories)
    rewards = [each.rollout.reward for each in trajectories]
    calls = [call.attributes for each in trajectories for call in each.calls]
    valid = [verdict for call in calls for verdict in _tool_calls(call)]
    seconds = [
        max(span.end for span in each.spans) - min(span.start for span in each.spans)
        for each in trajectories
        if each.spans
    ]
    return Behaviour(
        success_rate=sum(r is not None and r >= success_reward for r in rewards) / count,
        mean_turns=len(calls) / count,
        valid_tool_calls=statistics.fmean(valid) if valid else None,
        prompt_tokens=sum(call["prompt_tokens"] for call in calls) / count,
        completion_tokens=sum(call["completion_tokens"] for call in calls) / count,
        latency=statistics.fmean(seconds) if seconds else None,
    )


def _tool_calls(call: dict[str, Any]) -> Iterator[bool]:
    offered = {tool["function"]["name"]: tool["function"] for tool in call["tools"]}
    for choice in call["choices"]:
        for made in choice["message"].get("tool_calls") or []:
            try:
                schema = offered[made["function"]["name"]].get("parameters") or {}
                arguments = json.loads(made["function"]["arguments"])
                yield arguments.keys() >= set(schema.get("required", ()))
            except (ValueError, LookupError, TypeError, AttributeError):
                yield False
        if choice.get("unparsed"):
            yield False
