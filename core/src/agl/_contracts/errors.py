"""The errors that AGL raises on purpose, and the wording they share."""

import difflib
from collections.abc import Iterable


class AGLError(Exception):
    """A run cannot go on. The message names the cause and the fix."""


class UsageError(AGLError):
    """Something that the user passed is wrong."""


class Retry(Exception):
    """Raise it in an agent when the failure is not the model's: the rollout runs again."""


class StaleAttemptError(AGLError):
    """The attempt has ended or lost its lease, so the store refuses its writes."""


class StoreUnavailableError(AGLError):
    """The store cannot be reached for now. The call may or may not have taken effect."""


class EngineError(AGLError):
    """The engine failed through no fault of the request."""


class RequestError(AGLError):
    """A model call cannot be answered as asked. The agent gets it as an HTTP error."""

    def __init__(self, message: str, code: str = "invalid_request", status: int = 400) -> None:
        super().__init__(message)
        self.code = code
        self.status = status


def suggest(name: str, known: Iterable[str]) -> str:
    names = sorted(known)
    if nearest := difflib.get_close_matches(name, names, n=1):
        return f"did you mean {nearest[0]!r}?"
    return f"choose from: {', '.join(names)}" if names else "there are none"


def describe(error: BaseException) -> str:
    """An exception as one line."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
