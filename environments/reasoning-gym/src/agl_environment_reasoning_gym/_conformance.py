"""The kit for `agl-conformance environment reasoning-gym`."""

from typing import Any

title = "Reasoning Gym"
library = "reasoning-gym"
name = "chain_sum"
args = {"train_size": 50, "val_size": 20}


def solution(task: dict[str, Any]) -> list[Any]:
    return [f"<answer>{task['answer']}</answer>"]
