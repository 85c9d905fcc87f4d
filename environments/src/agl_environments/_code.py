"""An environment in which the model writes Python until it passes a task's tests."""

import re
import secrets
from typing import Any

from agl import UsageError
from agl_environments._sandbox import Sandbox, check, run_python


class CodeEnv:
    """A task has `prompt`, `tests`, and optionally `setup`, which runs before the model's code."""

    def __init__(
        self,
        *,
        seconds: float = 5.0,
        memory_mb: int = 256,
        output_bytes: int = 65_536,
        sandbox: Sandbox = "bubblewrap",
    ) -> None:
        check(sandbox)
        self._limits: dict[str, Any] = {"seconds": seconds, "memory_mb": memory_mb}
        self._limits |= {"output_bytes": output_bytes, "sandbox": sandbox}

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        self._task = options or {}
        for field in ("prompt", "tests"):
            if not (isinstance(text := self._task.get(field), str) and text.strip()):
                raise UsageError(f"a code task needs `{field}`, as text")
        return self._task["prompt"], {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        fenced = re.findall(r"(?s)```[ \t]*\w*[ \t]*\r?\n(.*?)(?:```|$)", action)
        parts = {
            "setup.py": self._task.get("setup") or "",
            "solution.py": fenced[0] if fenced else action,
            "tests.py": self._task["tests"],
        }
        # A program that exits early has not passed, whatever its exit code.
        proof = secrets.token_hex(16)
        program = "names = {'__name__': 'solution'}\n"
        for name, text in parts.items():
            program += f"exec(compile({text!r}, {name!r}, 'exec'), names)\n"
        result = run_python(f"{program}print({proof!r})", **self._limits)
        if result.exit_code == 0 and proof in result.output:
            return "The tests pass.", 1.0, True, False, {}
        problem = "\n".join(result.output.strip().splitlines()[-3:])[-600:]
        if result.limit:
            problem = f"it went over its {result.limit} limit"
        feedback = f"The tests fail: {problem or 'it ended before they ran'}"
        return feedback, 0.0, False, False, {"feedback": feedback}

    def close(self) -> None:
        pass
