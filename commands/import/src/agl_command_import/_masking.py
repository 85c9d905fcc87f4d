"""Replaces keys, e-mail addresses, card numbers and phone numbers with placeholders."""

import contextlib
import functools
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import phonenumbers
from detect_secrets.core.plugins.util import get_mapping_from_secret_type_to_class
from stdnum import luhn

from agl_command_import._records import decoded

_Found = tuple[int, int, str]
# The other detectors also match common words and ids, or only the first line of a key.
_DETECTORS = re.compile(
    "AWS|Azure|Discord|GitHub|GitLab|Jwt|Mailchimp|Npm|OpenAI|Pypi|SendGrid|Slack|Square|Stripe"
    "|Telegram"
)
_KEYS = [
    pattern
    for detector in get_mapping_from_secret_type_to_class().values()
    if _DETECTORS.match(detector.__name__)
    for pattern in getattr(detector, "denylist", ())
]
# Forms that are newer than the library.
_KEYS.append(
    re.compile(
        r"(?<![a-zA-Z0-9])(sk-|[srp]k[-_](lf|test)[-_]|hf_|gsk_|xai-|lsv2_|github_pat_|AIza)"
        r"(?=[\w-]*[\dA-Z])[\w-]{16,}",
        re.ASCII,
    )
)
_LONG_WORD = re.compile(r"[!-~]{19,}")
_REST_OF_KEY = re.compile(r"([\w-]|\.(?=[\w-]))*", re.ASCII)
_NAME = r"(?:api|access|auth|secret|private)[ _-]?(?:key|token)|secret|passw(?:or)?d"
_SECRET_NAME = re.compile(rf"(?:{_NAME}|authorization)$", re.IGNORECASE)
_LOCAL = r"[a-zA-Z0-9\xc0-\u052f_.+%-]"  # not Chinese, which has no space before an address
# Each with a text that it must hold, which is much faster to look for.
_PATTERNS = [
    (kind, hints, re.compile(pattern))
    for kind, hints, pattern in (
        ("KEY", ["private key"], r"(?s)(-----BEGIN [A-Z ]*PRIVATE KEY.*?(?:-----END[A-Z ]*-+|$))"),
        ("KEY", ["://"], r"://[^\s:/@]*:([^\s/\"]+)@"),
        ("KEY", ["bearer ", "basic "], r"(?a)\b(?:Bearer|Basic) ((?=\S*[\d=])[\w.~+/=-]{16,})"),
        (
            "KEY",
            ["key", "token", "secret", "passw"],
            rf"""(?i)(?:{_NAME})["']?(?: *[:=] *| is )["']?((?=[^\s"',;&]*\d)[^\s"',;&]{{6,}})""",
        ),
        (
            "EMAIL",
            ["@", "%40"],
            rf"(?<!{_LOCAL})({_LOCAL}+(?:'{_LOCAL}+)?(?:@|%40)(?:[\w-]+\.)+[a-zA-Z]{{2,}})",
        ),
    )
]
_DIGITS = re.compile(r"[+(]{0,2}\d(?:[ \xa0()./\u2010-\u2015-]{0,3}\d){7,}")
_CARD = re.compile(
    r"(?<!\d)(?<!\d\.)(?=([2-6]\d{3}"
    r"(?:([ \xa0.-])\d{4}\2\d{4}\2\d{4}|([ -])\d{6}\3\d{4,5}|\d{10,15}))(?!\d))"
)
# For numbers that are written without a country code.
_REGIONS = ("US", "GB", "DE", "FR", "IN", "CN", "JP", "AU")
_PHONE_SHAPE = re.compile(r"\(?(\+.*|(1[ .-])?(\(\d{3}\) ?|\d{3}[ .-])\d{3}[ .-]\d{4})")
# A decimal, an amount, a date or a Unix time.
_OTHER_NUMBER = re.compile(
    r"\d+\.\d+|\d{1,3}([ .]\d{3})+|\d{1,4}[./-]\d\d?[./-]\d{1,4}( \d\d)?|1\d{9}(\d{3})?"
)


class Masker:
    """For one conversation, in which one value always gets the same placeholder."""

    def __init__(self) -> None:
        self.placeholders = defaultdict[str, dict[str, str]](dict)
        """By kind, and then by value."""

    def value(self, value: Any, name: str = "") -> Any:
        if isinstance(value, dict):
            return {self.text(key): self.value(each, key) for key, each in value.items()}
        if isinstance(value, list):
            return [self.value(each) for each in value]
        if type(value) not in (str, int) or value == "":
            return value
        if _SECRET_NAME.search(name):
            return self._placeholder("KEY", str(value))
        return value if (masked := self.text(str(value))) == str(value) else masked

    def text(self, text: str) -> str:
        """JSON stays valid, and its escapes hide nothing."""
        if (parsed := decoded(text)) is not text:
            with contextlib.suppress(RecursionError):
                masked = self.value(parsed)
                return text if masked == parsed else json.dumps(masked, ensure_ascii=False)
        parts, position = [], 0
        for start, end, kind in _find(text):
            if start >= position:
                parts += [text[position:start], self._placeholder(kind, text[start:end])]
            position = max(position, end)
        return "".join(parts) + text[position:]

    def _placeholder(self, kind: str, text: str) -> str:
        same = re.sub(r"\D", "", text)[-9:] if kind in ("CARD", "PHONE") else text.lower()
        known = self.placeholders[kind]
        return known.setdefault(same, f"[{kind}_{len(known) + 1}]")


@functools.lru_cache(maxsize=256)  # a system prompt comes again and again
def _find(text: str) -> list[_Found]:
    lower = text.lower()
    found = [
        (*match.span(1), kind)
        for kind, hints, pattern in _PATTERNS
        if any(hint in lower for hint in hints)
        for match in pattern.finditer(text)
    ]
    found += [*_keys(text), *_numbers(text)]
    return sorted(found, key=lambda each: (each[0], -each[1]))


def _keys(text: str) -> Iterator[_Found]:
    for word in _LONG_WORD.finditer(text):
        for match in (each for key in _KEYS for each in key.finditer(text, *word.span())):
            rest = _REST_OF_KEY.match(text, match.end())  # some patterns stop before a key ends
            yield match.start(), (rest or match).end(), "KEY"


def _numbers(text: str) -> Iterator[_Found]:
    for run in _DIGITS.finditer(text):
        # With its neighbours, which tell a number from a part of an id or an amount.
        offset = max(run.start() - 2, 0)
        near = text[offset : run.end() + 3]
        cards = [m for m in _CARD.finditer(near) if luhn.is_valid(re.sub(r"\D", "", m[1]))]
        yield from ((offset + m.start(1), offset + m.end(1), "CARD") for m in cards)
        if not _OTHER_NUMBER.fullmatch(run[0].lstrip("(")):
            for phone in _phones(near):
                unclosed = phone.raw_string.count("(") > phone.raw_string.count(")")
                if not _OTHER_NUMBER.fullmatch(phone.raw_string[unclosed:]):
                    yield offset + phone.start + unclosed, offset + phone.end, "PHONE"


def _phones(text: str) -> Iterator[phonenumbers.PhoneNumberMatch]:
    for region in _REGIONS:
        for match in phonenumbers.PhoneNumberMatcher(text, region):
            if sum(map(str.isdigit, match.raw_string)) > 9 or match.raw_string[0] == "+":
                yield match
                if sum(map(str.isdigit, text)) - sum(map(str.isdigit, match.raw_string)) < 8:
                    return  # no room for another, and each region is slow
    # A number that no country has given out may still be someone's, mistyped.
    for match in phonenumbers.PhoneNumberMatcher(text, "US", phonenumbers.Leniency.POSSIBLE):
        if _PHONE_SHAPE.fullmatch(match.raw_string):
            yield match
