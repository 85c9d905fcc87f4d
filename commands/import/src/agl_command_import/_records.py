"""What every format is read into."""

import contextlib
import hashlib
import json
import math
from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

Json = dict[str, Any]
_VERDICTS = {"true": 1.0, "yes": 1.0, "pass": 1.0, "false": 0.0, "no": 0.0, "fail": 0.0}


@dataclass(frozen=True)
class Span:
    """Any step of a trace. A score that names it belongs to that trace."""

    id: str | None
    trace: str | None
    session: str | None = None
    start: float = 0.0


@dataclass(frozen=True)
class Call:
    """One model call. Its request and response are in whichever API's format was recorded."""

    span: Span
    request: Any
    response: Any
    switch: str
    """What makes its tool record content."""
    tools: Any = None
    problem: str | None = None
    """Why it is of no use, if its tool says so."""
    is_transcript: bool = False
    """Its request is a whole conversation, and every reply in that is the model's own."""


@dataclass(frozen=True)
class Score:
    subject: str
    """The id of a span, a trace or a session."""
    name: str
    value: float | None
    comment: str | None = None
    id: str | None = None


Item = Span | Call | Score
FAILED = "the call failed"


class UnusableError(Exception):
    """Its message is the reason why a call is left out."""


@dataclass
class LeftOut:
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    """By what was left out, and why."""
    first: dict[tuple[str, str], str] = field(default_factory=dict)

    def add(self, what: str, why: str, place: str) -> None:
        self.counts[what, why] += 1
        self.first.setdefault((what, why), place)

    def lines(self) -> list[str]:
        return [
            f"  {plural(count, what)}: {why} (first at {self.first[what, why]})"
            for (what, why), count in self.counts.most_common()
        ]


def digest(value: Any) -> bytes:
    return hashlib.blake2b(
        json.dumps(value, sort_keys=True, default=str).encode(), digest_size=16
    ).digest()


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def decoded(value: Any) -> Any:
    """Tracers store objects and lists as JSON text. Any other text stays as it is."""
    if isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def at(value: Any, *paths: str) -> Any:
    """What is under the first of these dotted paths that holds anything."""
    for path in paths:
        found = value
        for key in path.split("."):
            found = found.get(key) if isinstance(found := decoded(found), dict) else None
        if found not in (None, "", [], {}):
            return found
    return None


def identifier(value: Any) -> str | None:
    return None if value in (None, "") else str(value).removeprefix("0x")


def seconds(time: Any) -> float:
    """From ISO 8601, or from a Unix time in any unit. 0 if it is neither."""
    with contextlib.suppress(ValueError, TypeError):
        number = float(time)
        while 1e11 < number < math.inf:
            number /= 1000
        return number if math.isfinite(number) else 0.0
    with contextlib.suppress(ValueError):
        moment = datetime.fromisoformat(str(time))
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return 0.0


def score(subject: Any, name: Any, value: Any, comment: Any = None, id: Any = None) -> Score:
    """A label that is no number and no verdict is kept as a comment."""
    number = _VERDICTS.get(str(value).lower())
    with contextlib.suppress(ValueError, TypeError):
        number = float(value) if math.isfinite(float(value)) else None
    label = value if number is None and isinstance(value, str) else None
    words = ": ".join(str(each) for each in (label, comment) if each) or None
    return Score(identifier(subject) or "", str(name or "score"), number, words, identifier(id))
