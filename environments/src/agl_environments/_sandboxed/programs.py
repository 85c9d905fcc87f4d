"""The two programs: one serves the solution, and the other runs the tests against it."""

import builtins
import importlib
import io
import os
import sys
import traceback
import types
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from .channel import Channel
from .errors import SETUP, SOLUTION, TESTS, place_of

# The exit codes of the tests. No other way of ending gives the first.
PASSED, FAILED, SETUP_FAILED, NEEDS_SOLUTION = 40, 41, 42, 43


class _Printed(io.StringIO):
    """Sends the solution's output to the tests, which may be capturing it."""

    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel

    def write(self, text: str) -> int:
        self._channel.tell(str(text))
        return len(text)


class _Builtins(dict[str, Any]):
    """Python looks here last, so the solution gives only the names that nothing else does."""

    find: Callable[[str], Any] | None = None

    def __missing__(self, name: str) -> Any:
        if self.find is None:
            raise KeyError(name)
        if callable(value := self.find(name)):  # a variable may change, so is fetched each time
            self[name] = value
        return value


def serve_solution(descriptors: tuple[int, int], setup: str, solution: str) -> NoReturn:
    channel = Channel(descriptors, on_broken=_broken, is_trusted=True)
    sys.stdout, names = _Printed(channel), _new_module()

    def load() -> Callable[[str], Any]:
        exec(compile(setup, SETUP, "exec"), names)
        exec(compile(solution, SOLUTION, "exec"), names)
        return names.__getitem__

    channel.serve(load)


def run_tests(
    descriptors: tuple[int, int] | None,
    setup: str,
    tests: str,
    entry_points: Sequence[str],
    modules: Sequence[str],
    refused: Sequence[str],
) -> NoReturn:
    """With no solution to call, they run as far as their first use of one."""
    names = _new_module()
    names["__builtins__"] = fallback = _Builtins(vars(builtins))
    try:
        exec(compile(setup, SETUP, "exec"), names)
    except BaseException as error:
        _end(SETUP_FAILED, _described(error))
    for name in entry_points:
        names.pop(name, None)
        fallback.pop(name, None)
    try:
        find = _load(descriptors, frozenset(refused)) if descriptors else _needs_solution
        fallback.find = lambda name: (importlib.import_module if name in modules else find)(name)
        exec(compile(tests, TESTS, "exec"), names)
    except BaseException as error:
        _end(FAILED, _described(error))
    _end(PASSED)


def _load(descriptors: tuple[int, int], refused: frozenset[str]) -> Callable[[str], Any]:
    return Channel(descriptors, on_broken=_broken, refused=refused, is_trusted=False).handle(0)()


def _needs_solution(name: str) -> NoReturn:
    _end(NEEDS_SOLUTION)


def _broken(cause: BaseException | None) -> NoReturn:
    is_a_limit = isinstance(cause, MemoryError | RecursionError)
    _end(FAILED, type(cause).__name__ if is_a_limit else "")


def _new_module() -> dict[str, Any]:
    """Both ends use one name, so an exception class of the setup is the same at both."""
    module = sys.modules["solution"] = types.ModuleType("solution")
    return vars(module)


def _described(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return ""
    return f"{place_of(error)}\n{''.join(traceback.format_exception_only(error))}"


def _end(exit_code: int, problem: str = "") -> NoReturn:
    """Exits at once, so that no handler or thread of the tests' can change the verdict."""
    os.write(1, f"\n{problem}".encode(errors="replace")[-2000:])
    os._exit(exit_code)
