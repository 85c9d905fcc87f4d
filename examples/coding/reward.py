"""Scores what a coding agent left in its workspace."""

from typing import Any

from agl_environments import Workspace


def score(task: dict[str, Any], output: str, workspace: Workspace) -> float:
    """The check runs in the sandbox, since it may run the model's code."""
    return float(workspace.run(task["check"]).exit_code == 0)
