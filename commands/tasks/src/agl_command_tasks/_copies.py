"""Finds tasks that only reword an earlier one."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from rapidfuzz import process
from rapidfuzz.distance import Indel

_ALIKE = 0.8
SHORT = 3  # words
# Chinese and Japanese have no spaces, so each character is a word.
_WORD = re.compile(r"[\u2e80-\ua4cf]|\d+|[^\W\d\u2e80-\ua4cf]+|[+*/^=<>%]|-(?![^\W\d])")


class Seen:
    """Tasks that share most words still differ if a number, a sign or a short answer does."""

    def __init__(self, column: str, held_out: Sequence[dict[str, Any]] = ()) -> None:
        """A task that is like a held-out one is a copy, whatever its answer."""
        self._column = column
        self._texts: set[tuple[str, ...]] = set()
        self._groups = defaultdict[str, list[list[str]]](list)
        for words in (words_of(task[column]) for task in held_out):
            self._group(words, None).append(sorted(words))

    def add(self, task: dict[str, Any]) -> bool:
        """Whether it is new."""
        words = words_of(task[self._column])
        others = {name: words_of(value) for name, value in task.items() if name != self._column}
        group = self._group(words, {k: v for k, v in others.items() if len(v) <= SHORT})
        earlier, scorer = group + self._group(words, None), Indel.normalized_similarity
        near = process.extractOne(sorted(words), earlier, scorer=scorer, score_cutoff=_ALIKE)
        is_new = not near and tuple(words) not in self._texts
        self._texts.add(tuple(words))
        group.append(sorted(words))
        return is_new

    def _group(self, words: list[str], short: dict[str, list[str]] | None) -> list[list[str]]:
        facts = [word for word in words if not word.isalpha()]
        return self._groups[json.dumps([facts, short], sort_keys=True)]


def words_of(value: Any) -> list[str]:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return _WORD.findall(text.casefold())
