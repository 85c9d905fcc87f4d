"""Tells a CSV file's header from a title above it, and from a row of data.

`csv.Sniffer.has_header` will not do: it takes "Paris,France" for a header above "Rome,Italy".
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

_USUAL_NAME = re.compile(
    r"(?i)(\w+_)?(id|q|question|query|prompt|instruction|problem|input|text|context|answer"
    r"|response|completion|solution|output|target|label)"
)
_NAME = re.compile(r"[^\W\d][\w ()./%-]{0,40}")
_NUMBER = re.compile(r"\s*[-+]?\d[\d.,]*\s*")
_YEAR = re.compile(r"(19|20)\d\d")


@dataclass(frozen=True)
class Table:
    """The start of the file as it reads if this line is its header."""

    line: int
    separator: str
    is_spaced: bool
    rows: list[list[str]]

    @property
    def names(self) -> list[str]:
        return [cell.strip() for cell in self.rows[0] if cell.strip()]

    @property
    def has_usual_name(self) -> bool:
        return any(map(_USUAL_NAME.fullmatch, self.names))

    @property
    def is_regular(self) -> bool:
        return len(self.rows) > 1 and len(set(map(len, self.rows))) == 1

    @property
    def starts_with_data(self) -> bool:
        """Whether the first row holds numbers. Years, and pandas' 0, 1, 2, can be names."""
        numbers = [n for n in self.names if _NUMBER.fullmatch(n) and not _YEAR.fullmatch(n)]
        return numbers != [str(n) for n in range(len(numbers))] and not self.has_usual_name

    def is_under_title(self, above: Sequence["Table"]) -> bool:
        """Whether the lines above are plainly a title."""
        title, has_gap = above[0], self.line > above[-1].line + 1
        if title.has_usual_name or not (self.is_regular and all(map(_NAME.fullmatch, self.names))):
            return False
        is_phrase = " " in " ".join(title.names)
        rivals = (each for each in above if each.separator == self.separator or each.is_regular)
        if len(self.names) > 1 and all(len(each.names) < len(self.names) for each in rivals):
            signs = has_gap + is_phrase + (len(title.rows[0]) == len(self.rows[0]))
            return self.has_usual_name or self._is_header() or signs > 1
        # A line of the title is as wide as the table, and so could be its header.
        if len(self.names) > 1:
            return self.has_usual_name and has_gap and (len(above) == 1 or len(title.names) == 1)
        if len(above) > 1 and not all("".join(each.names).startswith("#") for each in above):
            return False
        if self.has_usual_name:
            return has_gap or is_phrase
        return has_gap and is_phrase and self.names[0].islower() and self._is_header()

    def may_be_under_title(self, first: "Table") -> bool:
        """Whether this, the second line, could be the header as well as the first could."""
        has_gap = self.line > first.line + 1 and " " in " ".join(first.names)
        is_a_name = len(self.names) == 1 and bool(_NAME.fullmatch(self.names[0]))
        are_usual = all(map(_USUAL_NAME.fullmatch, self.names))
        return not first.has_usual_name and (are_usual or (has_gap and is_a_name))

    def _is_header(self) -> bool:
        """Whether the first row differs: words above numbers, or lower case above capitals."""
        head, *body = self.rows
        columns = (column for name, *column in zip(head, *body, strict=True) if name.strip())
        if any(all(map(_NUMBER.fullmatch, column)) for column in columns):
            return True
        is_plain, *others = (re.fullmatch(r"[a-z_ ]+", "".join(row)) for row in self.rows)
        return bool(is_plain) and len(others) > 1 and not any(others)
