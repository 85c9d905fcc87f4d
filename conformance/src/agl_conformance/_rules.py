"""What a rule is, and what it is checked on."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any


class Broken(Exception):
    """The plugin breaks the rule. The message says what was seen."""


class NotApplicable(Exception):
    """The plugin lacks a capability that it need not have. The message says which."""


def expect(holds: object, seen: str) -> None:
    if not holds:
        raise Broken(seen)


def expect_equal(seen: object, wanted: object, what: str) -> None:
    expect(seen == wanted, f"{what}: expected {wanted!r:.300}, got {seen!r:.300}")


@dataclass(frozen=True)
class Subject:
    name: str
    plugin: Any
    """The class."""
    kit: ModuleType | None
    """The module in which its author supplies what the suite cannot make."""
    settings: dict[str, Any]
    folder: Path = Path()
    """Empty, and the rule's own."""


@dataclass(frozen=True)
class Rule:
    name: str
    promise: str
    fix: str
    check: Callable[[Subject], Any]
    optional: bool
    """Whether a plugin may switch it off, by giving a reason in `unsupported`."""


@dataclass(frozen=True)
class Suite:
    rules: list[Rule] = field(default_factory=list)

    def rule(self, *, fix: str, optional: bool = False) -> Callable[[Callable[..., Any]], Rule]:
        """The function's name is the rule's, and its docstring is the promise."""

        def add(check: Callable[[Subject], Any]) -> Rule:
            name = check.__name__.rstrip("_").replace("_", "-")
            self.rules.append(Rule(name, inspect.getdoc(check) or "", fix, check, optional))
            return self.rules[-1]

        return add
