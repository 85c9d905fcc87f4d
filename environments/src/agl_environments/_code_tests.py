"""A task's tests. They run in a sandbox of their own, and call the solution in another."""

import ast
import builtins
import contextlib
import functools
import os
import re
import signal
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib import resources
from typing import Any

from agl import Retry, UsageError
from agl_environments import _sandboxed
from agl_environments._sandbox import Execution, Limits, free_core, started, watch
from agl_environments._sandboxed.errors import SETUP, TESTS
from agl_environments._sandboxed.handles import SPOOFABLE
from agl_environments._sandboxed.programs import NEEDS_SOLUTION, PASSED, SETUP_FAILED

_KILLED = (-signal.SIGKILL, 128 + signal.SIGKILL)  # the second is bubblewrap's report of it
_MODULES = ("__init__", "values", "errors", "handles", "channel", "programs")
# The sandbox has none of the host's files, so the package travels as text.
_LOADER = """
import sys, types
for name, source in {sources!r}.items():
    module = sys.modules[name] = types.ModuleType(name)
    module.__package__, module.__path__ = "sandboxed", []
    exec(compile(source, name, "exec"), vars(module))
"""
_Function = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True)
class Tests:
    setup: str
    source: str
    entry_points: tuple[str, ...]
    """Names to take from the solution, even if the setup or Python's built-ins define them."""
    modules: tuple[str, ...]
    """Standard modules that the tests use. The solution must not replace them."""
    refused: tuple[str, ...]
    """Methods, such as `__eq__`, that the tests never call on the solution's objects."""
    limits: Limits

    def problem_with(self, solution: str) -> str | None:
        """None if it passes. Raises Retry if the fault is not the solution's."""
        with free_core, contextlib.ExitStack() as processes:
            # Once only the two processes hold the pipes, either sees the other's end.
            with _pipe() as calls, _pipe() as answers:
                theirs, ours = (calls[0], answers[1]), (answers[0], calls[1])
                program = _program("serve_solution", theirs, self.setup, solution)
                serving = processes.enter_context(started(program, self.limits, theirs))
                testing = processes.enter_context(started(self._program(ours), self.limits, ours))
            result = watch(testing, self.limits, [serving])
        if result.exit_code == PASSED and not result.limit:
            return None
        if result.exit_code in (SETUP_FAILED, *_KILLED) and not result.limit:
            raise Retry(f"the tests' own process failed: {_problem(result)}")
        return _problem(result)

    def run_alone(self) -> Execution:
        with free_core, started(self._program(None), self.limits) as process:
            return watch(process, self.limits)

    def _program(self, descriptors: tuple[int, int] | None) -> str:
        names = (self.entry_points, self.modules, self.refused)
        return _program("run_tests", descriptors, self.setup, self.source, *names)


@functools.lru_cache(maxsize=1024)
def checked_tests(
    prompt: str, setup: str, source: str, entry_points: tuple[str, ...], limits: Limits
) -> Tests:
    """Raises UsageError if the tests end before they use the solution: all replies would tie."""
    try:
        before, tree = ast.parse(setup, SETUP), ast.parse(source, TESTS)
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"a code task's own code is not valid Python: {error}") from None
    entry_points = entry_points or tuple(node.name for node in _defined(before) if _is_stub(node))
    owners = _names([node.value for node in ast.walk(tree) if isinstance(node, ast.Attribute)])
    modules = owners & sys.stdlib_module_names - set(entry_points)
    refused = {"__eq__", "__hash__", *(SPOOFABLE - set(re.findall(r"\w+", prompt)))}
    refused |= {"StopIteration"} - _names(ast.walk(tree))
    tests = Tests(setup, source, entry_points, tuple(modules), tuple(refused), limits)
    result = tests.run_alone()
    if result.exit_code != NEEDS_SOLUTION and not entry_points:
        # The task may be to fix the setup's function, or to write one with a built-in's name.
        called = _names(node.func for node in ast.walk(tree) if isinstance(node, ast.Call))
        own = called & {node.name for node in _defined(before)} or called & vars(builtins).keys()
        if len(own) == 1:
            tests = replace(tests, entry_points=tuple(own))
            result = tests.run_alone()
    if result.exit_code == NEEDS_SOLUTION:
        return tests
    ending = "pass" if result.exit_code == PASSED else f"fail ({_problem(result)})"
    raise UsageError(
        f"a code task's setup and tests {ending} before they use the solution: mend them, or name "
        "what the solution defines in `entry_point`"
    )


def _defined(tree: ast.Module | ast.ClassDef) -> list[_Function | ast.ClassDef]:
    return [node for node in tree.body if isinstance(node, _Function | ast.ClassDef)]


def _names(nodes: Any) -> set[str]:
    return {node.id for node in nodes if isinstance(node, ast.Name)}


def _is_stub(node: _Function | ast.ClassDef) -> bool:
    """Whether it is left for the solution to write."""
    if isinstance(node, ast.ClassDef):
        methods = [each for each in _defined(node) if each.name != "__init__"]
        return bool(methods) and all(map(_is_stub, methods))
    return all(
        isinstance(line, ast.Pass)
        or (isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant))
        or ast.unparse(line).startswith("raise NotImplementedError")
        for line in node.body
    )


def _problem(result: Execution) -> str:
    if result.limit:
        return f"it went over its {result.limit} limit"
    return "\n".join(result.output.strip().splitlines()[-3:])[-600:] or "it ended before they ran"


@functools.cache
def _loader() -> str:
    folder = resources.files(_sandboxed)
    sources = {
        f"sandboxed.{name}".removesuffix(".__init__"): (folder / f"{name}.py").read_text("utf-8")
        for name in _MODULES
    }
    return _LOADER.format(sources=sources)


def _program(function: str, *arguments: Any) -> str:
    return f"{_loader()}module.{function}(*{arguments!a})"


@contextlib.contextmanager
def _pipe() -> Iterator[Sequence[int]]:
    try:
        ends = os.pipe()
    except OSError as error:
        raise Retry(f"the sandbox does not start: {error}") from error
    try:
        yield ends
    finally:
        for end in ends:
            os.close(end)
