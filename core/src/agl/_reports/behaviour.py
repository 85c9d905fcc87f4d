"""How an agent went about its tasks, besides what it scored."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from agl._contracts.chat import ModelCall
from agl._contracts.returns import reaches, return_of
from agl._contracts.trajectories import Trajectory


@dataclass(frozen=True)
class Behaviour:
    """Means over all rollouts that ended, failed ones included."""

    success_rate: float
    mean_turns: float
    valid_tool_calls: float | None
    """The share that name an offered tool, with valid JSON and all its required arguments."""
    prompt_tokens: float
    completion_tokens: float
    latency: float | None
    """Wall-clock seconds for one rollout, with the others running concurrently."""


def usage(trajectory: Trajectory, success_reward: float) -> Counter[str]:
    """One rollout's counts, so that its trajectory need not stay in memory."""
    if not trajectory.rollout.has_ended:
        return Counter(cost=trajectory.cost or 0.0)  # type: ignore[return-value]
    reward, spans = return_of(trajectory.rollout), trajectory.spans
    calls = [call.model_call for call in trajectory.calls]
    valid = [verdict for call in calls for verdict in _tool_calls(call)]
    seconds = max(s.end for s in spans) - min(s.start for s in spans) if spans else 0.0
    sums: dict[str, Any] = {
        "rollouts": 1,
        "judged": trajectory.rollout.earnings.fault != "world",
        "successes": reward is not None and reaches(reward, success_reward),
        "calls": len(calls),
        "tool_calls": len(valid),
        "valid": sum(valid),
        "prompt_tokens": sum(call["prompt_tokens"] for call in calls),
        "completion_tokens": sum(call["completion_tokens"] for call in calls),
        "timed": bool(spans),
        "seconds": seconds,
        "cost": trajectory.cost or 0.0,
    }
    return Counter(sums)


def behaviour(sums: Counter[str]) -> Behaviour:
    count = sums["rollouts"] or 1
    return Behaviour(
        success_rate=sums["successes"] / (sums["judged"] or 1),
        mean_turns=sums["calls"] / count,
        valid_tool_calls=sums["valid"] / sums["tool_calls"] if sums["tool_calls"] else None,
        prompt_tokens=sums["prompt_tokens"] / count,
        completion_tokens=sums["completion_tokens"] / count,
        latency=sums["seconds"] / sums["timed"] if sums["timed"] else None,
    )


def _tool_calls(call: ModelCall) -> Iterator[bool]:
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
