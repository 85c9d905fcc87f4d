"""An environment in which the model writes Python until it passes a task's tests."""

import re
from typing import Any

from agl import UsageError
from agl_environments._code_tests import checked_tests
from agl_environments._sandbox import Limits, Sandbox


class CodeEnv:
    """A task has `prompt` and `tests`, and optionally `setup` and `entry_point`."""

    def __init__(
        self,
        *,
        seconds: float = 5.0,
        memory_mb: int = 256,
        output_bytes: int = 65_536,
        sandbox: Sandbox = "bubblewrap",
    ) -> None:
        self._limits = Limits(seconds, memory_mb, output_bytes, sandbox)
        self._limits.check()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        """A broken task is refused here: after a reply, the error would count against the model."""
        task = options or {}
        for field in ("prompt", "tests"):
            if not (isinstance(text := task.get(field), str) and text.strip()):
                raise UsageError(f"a code task needs `{field}`, as text")
        names = task.get("entry_point") or ()
        entry_points = (names,) if isinstance(names, str) else tuple(names)
        self._tests = checked_tests(
            task["prompt"], task.get("setup") or "", task["tests"], entry_points, self._limits
        )
        return task["prompt"], {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        fenced = re.findall(r"(?s)```[ \t]*\w*[ \t]*\r?\n(.*?)(?:```|$)", action)
        if not (problem := self._tests.problem_with(fenced[0] if fenced else action)):
            return "The tests pass.", 1.0, True, False, {}
        feedback = f"The tests fail: {problem}"
        return feedback, 0.0, False, False, {"feedback": feedback}

    def close(self) -> None:
        pass
