"""Stops a scorer from running a reply as code, whatever a release of the library does with it."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

# Python raises these audit events before it acts. `eval`, `exec` and SymPy's parser all compile.
_EVENTS = frozenset(
    {"compile", "pickle.find_class", "subprocess.Popen"}
    | {"os.system", "os.exec", "os.posix_spawn", "os.spawn"}
)


class RunsCode(Exception):
    """The scorer tried to, and was stopped."""


@dataclass
class _Scoring:
    trusted: set[bytes]
    stopped: str | None = None


_scoring: ContextVar[_Scoring | None] = ContextVar("agl_scoring", default=None)


@contextlib.contextmanager
def no_code(trusted: list[str]) -> Iterator[None]:
    """Inside, only `trusted` texts may be evaluated. Raises even if the scorer hid the refusal."""
    _install()
    token = _scoring.set(scoring := _Scoring({text.strip().encode() for text in trusted}))
    try:
        yield
    finally:
        _scoring.reset(token)
        if scoring.stopped:
            raise RunsCode(scoring.stopped)


@functools.cache
def _install() -> None:
    sys.addaudithook(_audit)  # a hook cannot be removed


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _EVENTS or not (scoring := _scoring.get()):
        return
    if event == "compile":
        source, file = arguments
        is_trusted = isinstance(source, bytes) and source.strip() in scoring.trusted
        if is_trusted or os.path.isfile(str(file)):  # a module that the scorer imports
            return
    scoring.stopped = event
    raise RunsCode(event)
