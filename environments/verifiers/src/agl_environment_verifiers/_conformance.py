"""The kit for `agl-conformance environment verifiers`."""

from typing import Any

title = "verifiers"
library = "verifiers"
name = "agl_verifiers_sample"


def solution(task: dict[str, Any]) -> list[Any]:
    return [task["answer"]]
