"""A logger sends each step's metrics elsewhere. The setting `log_to` names it."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

Listener = Callable[[int, Mapping[str, float]], None]
"""Takes a step's number and its metrics."""


@dataclass(frozen=True)
class LoggerSpec:
    run: str
    folder: Path
    settings: Mapping[str, Any]
    first_step: int
    """Steps from this one on take the place of any that an interrupted run logged."""


class Logger(Protocol):
    """Built with no arguments, before the model loads. Raises UsageError if it cannot work."""

    def logging(self, spec: LoggerSpec) -> AbstractContextManager[Listener]: ...
