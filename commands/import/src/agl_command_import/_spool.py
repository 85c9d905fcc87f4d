"""Keeps calls and scores in a temporary database, so that an export of any size can be joined."""

import json
import re
import sqlite3
from collections.abc import Iterator
from typing import Any

from agl_command_import._messages import Exchange, check_order
from agl_command_import._records import Json, LeftOut, Score, Span, UnusableError, digest

_SCHEMA = """
PRAGMA journal_mode = OFF;
CREATE TABLE calls (
    id INTEGER PRIMARY KEY, place, trace, session, start, is_transcript,
    whole,         -- a digest of its messages and its reply, without the system prompt
    turn,          -- of its reply and the user's last message
    prompt,        -- of its messages alone
    history, history_turn, history_prompt,  -- those three, of the last reply among its messages
    context,       -- of its system prompt and its tools
    parent, is_continued DEFAULT 0, UNIQUE (trace, whole, context)
);
CREATE TABLE bodies (call INTEGER PRIMARY KEY, response_id, body);
CREATE INDEX responses ON bodies (response_id);
CREATE TABLE waiting (start, body);
CREATE TABLE spans (id, trace, session, call);
CREATE TABLE scores (id UNIQUE, subject, name, value, comment);
"""


def said(message: Json) -> list[Any]:
    """A message without its ids, which differ between copies."""
    calls = [each["function"] for each in message.get("tool_calls", ())]
    calls = [(each["name"], json.loads(each["arguments"])) for each in calls]
    return [message["role"], message["content"].strip(), calls]


def split_system(messages: list[Json]) -> tuple[list[Json], list[Json]]:
    count = next((n for n, each in enumerate(messages) if each["role"] != "system"), 0)
    return messages[:count], messages[count:]


class Spool:
    def __init__(self) -> None:
        # With no name, SQLite makes a private file and unlinks it: unmasked text is never left.
        self.db = sqlite3.connect("")
        self.db.row_factory = sqlite3.Row
        self.db.executescript(_SCHEMA)

    def add_span(self, span: Span, call: int | None = None) -> None:
        row = span.id, span.trace, span.session, call
        self.db.execute("INSERT INTO spans VALUES (?, ?, ?, ?)", row)

    def add_score(self, score: Score) -> None:
        comment = score.comment and json.dumps(score.comment)  # SQLite refuses half an emoji
        row = score.id or digest(vars(score)), score.subject, score.name, score.value, comment
        self.db.execute("INSERT OR REPLACE INTO scores VALUES (?, ?, ?, ?, ?)", row)

    def add_call(self, place: str, span: Span, call: Exchange, is_transcript: bool) -> None:
        if call.previous_response_id:
            body = json.dumps([place, vars(span), vars(call)])
            self.db.execute("INSERT INTO waiting VALUES (?, ?)", (span.start, body))
            return
        check_order(call.messages)
        system, rest = split_system(call.messages)
        # Without its digits, since a system prompt often tells the time.
        prompts = [re.sub(r"\d+", "", each["content"]) for each in system]
        context = digest([prompts, sorted(tool["function"]["name"] for tool in call.tools)])
        *_, history, own = [(None, None, None), *_digests(rest)]
        row = place, span.trace, span.session or "", span.start, is_transcript, *own, *history
        added = self.db.execute(
            "INSERT OR IGNORE INTO calls (place, trace, session, start, is_transcript, whole, "
            "turn, prompt, history, history_turn, history_prompt, context) "
            "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (*row, context),
        )
        if not added.rowcount:  # by two tracers, or in two files
            raise UnusableError("it was recorded twice")
        body = json.dumps([call.messages, call.tools])
        self.db.execute(
            "INSERT INTO bodies VALUES (?, ?, ?)", (added.lastrowid, call.response_id, body)
        )
        self.add_span(span, added.lastrowid)

    def add_waiting(self, left_out: LeftOut) -> None:
        """A call that names an earlier response gets that one's messages in front of its own."""
        for (body,) in self.db.execute("SELECT body FROM waiting ORDER BY start, rowid"):
            place, span, fields = json.loads(body)
            call = Exchange(**fields)
            query = "SELECT call FROM bodies WHERE response_id = ?"
            try:
                if not (found := self.db.execute(query, [call.previous_response_id]).fetchone()):
                    raise UnusableError("the start of its conversation is missing")
                system, rest = split_system(call.messages)
                messages = system + split_system(self.body(found[0])[0])[1] + rest
                whole = Exchange(messages, call.tools, call.response_id, None)
                self.add_call(place, Span(**span), whole, False)
            except UnusableError as error:
                left_out.add("call", str(error), place)

    def body(self, call: int) -> tuple[list[Json], list[Json]]:
        """Its messages and its tools."""
        (body,) = self.db.execute("SELECT body FROM bodies WHERE call = ?", [call]).fetchone()
        messages, tools = json.loads(body)
        return messages, tools


def _digests(messages: list[Json]) -> Iterator[tuple[bytes, bytes, bytes]]:
    """`whole`, `turn` and `prompt` for each reply."""
    whole, asked = b"", ""
    for message in messages:
        own = digest(said(message)).hex()
        prompt, whole = whole, digest([whole.hex(), own])
        asked = own if message["role"] == "user" else asked
        if message["role"] == "assistant":
            yield whole, digest([asked, own]), prompt
