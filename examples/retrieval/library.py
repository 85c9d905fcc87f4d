"""A small library of pages about made-up islands, and a search of it."""

import itertools
import random
import re
import sqlite3
import threading

_draws = random.Random(0)
_NAMES = (
    ["Var", "Mel", "Tor", "Osk", "Bri", "Dun", "Kel", "Sor", "Ath", "Nim"],
    ["a", "i", "o", "u", "e"],
    ["nd", "sk", "th", "rn"],
)
_FACTS = {
    "export": ["wool", "salt", "copper", "timber", "honey", "amber"],
    "bird": ["heron", "puffin", "kestrel", "plover", "tern"],
}
ISLANDS = {
    "".join(parts): {topic: _draws.choice(values) for topic, values in _FACTS.items()}
    for parts in itertools.product(*_NAMES)
}

_lock, _index = threading.Lock(), sqlite3.connect(":memory:", check_same_thread=False)
_index.execute("CREATE VIRTUAL TABLE pages USING fts5(text)")
_index.executemany(
    "INSERT INTO pages VALUES (?)",
    [
        (f"The main {topic} of {name} is {value}.",)
        for name, facts in ISLANDS.items()
        for topic, value in facts.items()
    ],
)


def search(query: str) -> str:
    words = " OR ".join(f'"{word}"' for word in re.findall(r"\w+", query)[:20]) or '""'
    with _lock:
        best = "SELECT text FROM pages WHERE pages MATCH ? ORDER BY rank LIMIT 3"
        return "\n".join(text for (text,) in _index.execute(best, [words])) or "Nothing found."
