"""Writes conversations as tasks and chats, masked and without copies."""

import json
import re
from collections import Counter
from typing import TextIO

from agl_command_import._conversations import Conversation
from agl_command_import._masking import Masker
from agl_command_import._records import Json, LeftOut, digest
from agl_command_import._spool import Spool, said

# Tracers cut text at any place, and no tokenizer takes half of an emoji.
_SURROGATE = re.compile("[\ud800-\udfff]")


class Output:
    def __init__(
        self, tasks: TextIO, chats: TextIO, spool: Spool, left_out: LeftOut, *, mask: bool
    ) -> None:
        self.written = Counter[str]()
        self.masked = Counter[str]()
        self._files, self._left_out, self._mask = {"task": tasks, "chat": chats}, left_out, mask
        self._db = spool.db
        self._db.execute("CREATE TABLE written (digest PRIMARY KEY) WITHOUT ROWID")

    def add(self, conversation: Conversation) -> None:
        masker, place = Masker(), conversation.place
        for chat in filter(_teaches, conversation.chats):
            chat = _masked_chat(chat, masker) if self._mask else chat
            key = digest([list(map(said, chat["messages"])), chat["tools"]])
            self._write("chat", key, chat, "a copy of an earlier one", place)
        task = {
            name: masker.text(value) if self._mask and isinstance(value, str) else value
            for name in ("question", "answer", "score", "feedback")
            if (value := getattr(conversation, name)) is not None
        }
        key = digest(str(task["question"]).casefold().split())
        task = {"id": key.hex()[:16]} | task
        self._write("task", key, task, "an earlier one has the same question", place)
        self.masked.update({kind: len(own) for kind, own in masker.placeholders.items()})

    def _write(self, kind: str, key: bytes, row: Json, why: str, place: str) -> None:
        if self._db.execute("INSERT OR IGNORE INTO written VALUES (?)", [key]).rowcount:
            line = _SURROGATE.sub("\ufffd", json.dumps(row, ensure_ascii=False))
            self._files[kind].write(f"{line}\n")
            self.written[kind] += 1
        else:
            self._left_out.add(kind, why, place)


def _teaches(chat: Json) -> bool:
    """SFT refuses a chat whose every reply has the weight 0."""
    return any(
        each["role"] == "assistant" and "weight" not in each for each in chat["messages"][1:]
    )


def _masked_chat(chat: Json, masker: Masker) -> Json:
    for message in chat["messages"]:
        message["content"] = masker.text(message["content"])
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = masker.text(call["function"]["arguments"])
    return chat | {"tools": masker.value(chat["tools"])}
