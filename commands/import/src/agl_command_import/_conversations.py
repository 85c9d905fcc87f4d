"""Joins calls into conversations. A call's parent is the call that wrote its last earlier reply."""

import itertools
import json
import sqlite3
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from agl_command_import._records import Json
from agl_command_import._spool import Spool, split_system

_PREPARE = """
CREATE INDEX spans_by_id ON spans (id);
CREATE INDEX spans_by_trace ON spans (trace);
CREATE INDEX spans_by_call ON spans (call);
CREATE INDEX scores_by_subject ON scores (subject);
UPDATE calls SET session = coalesce(
    (SELECT session FROM spans WHERE trace = calls.trace AND session IS NOT NULL), ''
) WHERE session = '';
CREATE INDEX by_whole ON calls (whole, session, is_continued, start);
CREATE INDEX by_turn ON calls (turn, session, is_continued, start);
CREATE INDEX by_prompt ON calls (prompt, session, is_continued, start);
CREATE INDEX by_trace ON calls (trace, prompt, start);
CREATE INDEX by_history ON calls (history, parent, whole);
-- A score of a model call stays with that call. A score of any other span is its trace's.
UPDATE scores SET subject = coalesce(
    (SELECT trace FROM spans WHERE id = scores.subject GROUP BY id HAVING max(call) IS NULL),
    subject
);
"""
_LATEST = "ORDER BY start DESC, id DESC LIMIT 1"
_BEFORE = "session = :session AND is_continued = {} AND (start, id) < (:start, :id)"
# Many conversations may open alike. The likeliest parent comes first.
_PARENTS = [
    f"SELECT id FROM calls WHERE {condition} {_LATEST}"
    for condition in (
        "trace = :trace AND whole = :history",
        f"whole = :history AND {_BEFORE.format(0)}",
        "whole = :history AND session = :session AND is_continued = 0",
        "whole = :history AND session = :session AND is_continued = 1",
        # The agent trimmed its history, or left the tool calls out of it.
        f"turn = :history_turn AND {_BEFORE.format(0)}",
        f"turn = :history_turn AND {_BEFORE.format(1)}",
        # It reworded the reply.
        "trace = :trace AND prompt = :history_prompt",
        f"prompt = :history_prompt AND {_BEFORE.format(0)}",
    )
]


@dataclass(frozen=True)
class Conversation:
    place: str
    system: str
    question: str
    answer: str | None
    chats: list[Json]
    """One, unless the agent changed its prompt, its tools or its history along the way."""
    score: float | None
    feedback: str | None


def link(spool: Spool) -> Iterator[None]:
    """Yields after each call, so that the work can be interrupted."""
    db = spool.db
    db.executescript(_PREPARE)
    db.execute("CREATE TABLE later AS SELECT * FROM calls WHERE history NOTNULL ORDER BY start, id")
    for call in db.execute("SELECT * FROM later ORDER BY rowid"):
        found = (db.execute(query, dict(call)).fetchone() for query in _PARENTS)
        if parent := next(filter(None, found), None):
            db.execute("UPDATE calls SET parent = ? WHERE id = ?", (parent["id"], call["id"]))
            db.execute("UPDATE calls SET is_continued = 1 WHERE id = ?", [parent["id"]])
        yield


def score_names(spool: Spool) -> list[str]:
    query = "SELECT DISTINCT name FROM scores WHERE value NOTNULL ORDER BY name"
    return [name for (name,) in spool.db.execute(query)]


def conversations(spool: Spool, score_name: str | None) -> Iterator[Conversation]:
    """In the order in which they ended."""
    db = spool.db
    for last in db.execute("SELECT * FROM calls WHERE NOT is_continued ORDER BY start, id"):
        chain = {last["id"]: (call := last)}
        while call["parent"] and call["parent"] not in chain:
            call = db.execute("SELECT * FROM calls WHERE id = ?", [call["parent"]]).fetchone()
            chain[call["id"]] = call
        calls = list(reversed(chain.values()))
        chats = [_chat(spool, stretch) for stretch in _stretches(calls)]
        system, opening = split_system(spool.body(calls[0]["id"])[0])
        reply = chats[-1]["messages"][-1]
        yield Conversation(
            last["place"],
            "\n".join(each["content"] for each in system),
            _question(opening, _has_examples(db, calls[0])),
            None if reply.get("tool_calls") else reply["content"],
            chats,
            *_scored(db, calls, score_name),
        )


def _stretches(calls: list[sqlite3.Row]) -> list[list[sqlite3.Row]]:
    """Within one, each call only adds to the call before it."""
    found = [calls[:1]]
    for before, call in itertools.pairwise(calls):
        if (before["whole"], before["context"]) != (call["history"], call["context"]):
            found.append([])
        found[-1].append(call)
    return found


def _chat(spool: Spool, calls: list[sqlite3.Row]) -> Json:
    """A reply is learned only after what the model really read before it."""
    messages, tools = spool.body(calls[-1]["id"])
    replies = [each for each in messages if each["role"] == "assistant"]
    if not (calls[0]["is_transcript"] and calls[0]["parent"] is None):
        for reply in replies[: -len(calls)]:
            reply["weight"] = 0
    return {"messages": messages, "tools": tools}


def _has_examples(db: sqlite3.Connection, first: sqlite3.Row) -> bool:
    """Replies that no call wrote, and that other conversations begin with too, are few-shot."""
    query = "SELECT 1 FROM calls WHERE history = ? AND parent ISNULL AND whole != ? LIMIT 1"
    return bool(db.execute(query, (first["history"], first["whole"])).fetchone())


def _question(messages: list[Json], has_examples: bool) -> str:
    runs = itertools.groupby(messages, lambda each: each["role"])
    asked = ["\n\n".join(each["content"] for each in run) for role, run in runs if role == "user"]
    return asked[-1 if has_examples else 0]


def _scored(
    db: sqlite3.Connection, calls: list[sqlite3.Row], name: str | None
) -> tuple[float | None, str | None]:
    """The mean of the scores of this name, and the comments that come with no other score."""
    subjects: dict[str, None] = {}
    for call in calls:
        spans = db.execute("SELECT id FROM spans WHERE call = ?", [call["id"]])
        subjects |= dict.fromkeys([*(id for (id,) in spans), call["trace"], call["session"]])
    query = "SELECT name, value, comment FROM scores WHERE subject = ? ORDER BY rowid"
    scores = [row for each in filter(None, subjects) for row in db.execute(query, [each])]
    scores = [row for row in scores if name in (None, row["name"]) or row["value"] is None]
    values = [row["value"] for row in scores if row["name"] == name and row["value"] is not None]
    comments = dict.fromkeys(json.loads(row["comment"]) for row in scores if row["comment"])
    return statistics.fmean(values) if values else None, "\n".join(comments) or None
