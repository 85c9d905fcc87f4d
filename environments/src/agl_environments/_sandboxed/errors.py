"""Serializes an exception, and rebuilds it in the other process."""

import builtins
import contextlib
import functools
import sys
from typing import Any

SETUP, SOLUTION, TESTS = "setup.py", "solution.py", "tests.py"
_PLACE = "_raised_at"


def place_of(error: BaseException) -> str:
    """The last line of the task's or the model's code that it came through."""
    place, entry = "", error.__traceback__
    while entry:
        if (code := entry.tb_frame.f_code).co_filename in (SETUP, SOLUTION, TESTS):
            place = f'File "{code.co_filename}", line {entry.tb_lineno}, in {code.co_name}'
        entry = entry.tb_next
    return vars(error).get(_PLACE) or place


def class_parts(kind: type) -> list[Any]:
    bases = tuple(base for base in kind.__bases__ if issubclass(base, BaseException))
    return [kind.__module__, kind.__name__, bases]


def build_class(module: str, name: str, bases: tuple[type, ...]) -> type:
    """This end's own class of that name, or else a stand-in with the same bases."""
    # unittest takes some of its own exceptions for a test that has not failed.
    known = None if module.startswith("unittest") else sys.modules.get(module)
    kind = vars(known).get(name) if known else None
    if isinstance(kind, type) and issubclass(kind, BaseException):
        return kind
    return _stand_in(module, name, bases)


@functools.cache
def _stand_in(module: str, name: str, bases: tuple[type, ...]) -> type:
    if not bases or not all(issubclass(base, BaseException) for base in bases):
        raise TypeError(f"{name} is no exception")
    return type(name, bases, {"__module__": module, "__str__": lambda error: error._text})


def parts(error: BaseException) -> list[Any]:
    fields = vars(error) | {_PLACE: place_of(error), "_text": str(error)}
    # A built-in exception may keep more than `args`, such as an OSError's file name.
    arguments = error.__reduce__()[1] if type(error).__module__ == "builtins" else error.args
    return [type(error), arguments, tuple(fields.items())]


def build(
    refused: frozenset[str], kind: type[BaseException], arguments: Any, fields: Any
) -> BaseException:
    """Only a built-in `__init__` runs: another may take other arguments than it keeps."""
    built_in = next(base for base in kind.__mro__ if base is vars(builtins).get(base.__name__))
    error = built_in.__new__(kind, *arguments)
    with contextlib.suppress(TypeError):
        built_in.__init__(error, *arguments)
    vars(error).update((name, value) for name, value in fields if name not in refused)
    return error
