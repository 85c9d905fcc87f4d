"""Reads a file's records into the spool, and counts those that are of no use."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from agl import UsageError
from agl_command_import._files import read_records
from agl_command_import._formats import format_of
from agl_command_import._messages import read_call
from agl_command_import._records import Call, Item, LeftOut, Score, UnusableError
from agl_command_import._spool import Spool

# What a record raises if its fields are not what its format's are.
_MISSHAPEN = (ValueError, LookupError, TypeError, AttributeError, StopIteration, RuntimeError)
_KNOWN = "OpenTelemetry, Phoenix, Langfuse, LangSmith, MLflow or a chat log"


def read_file(path: Path, spool: Spool, left_out: LeftOut, calls: Counter[str]) -> Iterator[None]:
    """Counts the model calls of each format. Yields after each record."""
    foreign, is_known = f"{path}: it is empty", False
    for number, (place, record) in enumerate(read_records(path)):
        if not (found := format_of(record)):
            if not number:
                has = f"has the keys {list(record)!r:.200}" if isinstance(record, dict) else None
                foreign = f"{place}: no trace of {_KNOWN}; it {has or 'is not an object'}"
            left_out.add("record", "in no known format", place)
        else:
            is_known = True
            try:
                items = list(found[1](record))
            except _MISSHAPEN:
                items = []
                left_out.add("record", f"its fields are not as {found[0]} has them", place)
            calls[found[0]] += sum(isinstance(each, Call) for each in items)
            for item in items:
                _add(item, place, spool, left_out)
        yield
    if not is_known:
        raise UsageError(foreign)


def _add(item: Item, place: str, spool: Spool, left_out: LeftOut) -> None:
    if isinstance(item, Score):
        spool.add_score(item)
    elif not isinstance(item, Call):
        spool.add_span(item)
    else:
        try:
            spool.add_call(place, item.span, read_call(item), item.is_transcript)
        except (UnusableError, *_MISSHAPEN) as error:
            known = isinstance(error, UnusableError)
            left_out.add(
                "call", str(error) if known else "its messages are in no known form", place
            )
            spool.add_span(item.span)
