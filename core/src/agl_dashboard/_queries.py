"""Reads a page's query. Each function raises RequestError for a value that it cannot take."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any, get_args

from agl.plugin import RequestError
from agl.serving import Mode, RolloutStatus
from agl_dashboard._listing import Answer, Order, Search

Query = Mapping[str, str]


def number(query: Query, name: str) -> int | None:
    if name in query and not (query[name].isdecimal() and len(query[name]) < 10):
        raise RequestError(f"{name} must be a whole number")
    return int(query[name]) if name in query else None


def search(query: Query) -> Search:
    return Search(
        mode=_choice(query, "mode", Mode),
        step=number(query, "step"),
        group=number(query, "group"),
        status=_choice(query, "status", RolloutStatus),
        dropped=_reason(query, "dropped"),
        failure=_reason(query, "failure"),
        answer=_choice(query, "answer", Answer),
        text=query.get("text", ""),
        least=_reward(query, "least"),
        most=_reward(query, "most"),
        order=_choice(query, "order", Order) or "newest",
    )


def _reason(query: Query, name: str) -> str | None:
    """The pages show agent_error as "agent error"."""
    return "_".join(query.get(name, "").split()) or None


def _reward(query: Query, name: str) -> float | None:
    with contextlib.suppress(ValueError):
        if name not in query or math.isfinite(float(query[name])):
            return float(query[name]) if name in query else None
    raise RequestError(f"{name} must be a number")


def _choice(query: Query, name: str, kind: Any) -> Any:
    if query.get(name) not in (None, *get_args(kind)):
        raise RequestError(f"{name} is one of {', '.join(get_args(kind))}")
    return query.get(name)
