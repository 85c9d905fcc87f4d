"""Finds tokens and passwords in settings and in text, so that none is stored or logged."""

import functools
import os
import re
from typing import Any

HIDDEN = "[hidden]"

# By its last word: `hf_token` holds a secret, and `token_budget` and `max_tokens` do not.
_SECRET_NAME = re.compile(
    r"(^|[^a-z])((api|access|auth|secret|private)?(key|token)s?(?<!tokens)|secrets?|pass(word|wd)?"
    r"|pgpassword|pwd(?<!^pwd)|credentials?|auth(orization)?|cookie|sig(nature)?|headers)$"
)
_HARMLESS_NAME = re.compile(
    r"(^|[_.])(bos|eos|pad|unk|sep|mask|stop|image|prompt|reward|sort)_(token|key)$"
)
_IN_TEXT = re.compile(
    r"(?<=://)(?P<user>[^\s:/@]*:)[^\s/\"]+(?=@)"  # greedy: people forget to escape an @
    r"|(?<=://)[\w-]{20,}(?=@)"
    r"|(?P<scheme>\b(?:Bearer|Basic) )[\w.~+/=-]{16,}"
    r"|\b(?:hf_|sk-|tml-|ghp_|github_pat_|xox[a-z]-)[\w-]{16,}"
)
_ASSIGNMENT = re.compile(
    r"""(?<![\w.-])(?P<name>[\w.-]{1,100}=|--[\w.-]{1,100} +(?!-))"""
    r"""(?=(?P<value>"[^"]*"|'[^']*'|[^\s&"']+))"""
)
_SHORTEST = 12  # a shorter value is a placeholder, and may be a common word


@functools.lru_cache(maxsize=4096)
def names_a_secret(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name).lower()
    return bool(_SECRET_NAME.search(words)) and not _HARMLESS_NAME.search(words)


def masked_text(text: str, mask: str = HIDDEN) -> str:
    """Hides the environment's secrets, passwords in URLs, and keys of well-known forms."""
    for name in filter(names_a_secret, os.environ):
        if len(secret := os.environ.get(name, "")) >= _SHORTEST:
            text = text.replace(secret, mask)
    return _IN_TEXT.sub(lambda found: (found["user"] or found["scheme"] or "") + mask, text)


def masked_settings(value: Any, name: str = "") -> Any:
    """As `masked_text`. Also hides the value of a setting, flag or query named like a secret."""
    if value and not isinstance(value, bool) and (names_a_secret(name) or _is_opaque(value, name)):
        return HIDDEN
    if isinstance(value, dict):
        return {
            key: masked_settings(each, f"{name}.{key}".lstrip(".")) for key, each in value.items()
        }
    if isinstance(value, list):
        flags = ["", *(each if str(each).startswith("--") else "" for each in value)]
        return [masked_settings(*pair) for pair in zip(value, flags, strict=False)]
    if not isinstance(value, str):
        return value
    for found in reversed(list(_ASSIGNMENT.finditer(value))):
        if names_a_secret(found["name"].rstrip("= ")) and "$" not in found["value"][:2]:
            value = value[: found.end()] + HIDDEN + value[found.end("value") :]
    return masked_text(value)


def _is_opaque(value: Any, name: str) -> bool:
    """An environment variable may hold a secret under any name, so only plain values are kept."""
    variable = re.search(r"env(?:_vars)?\.(\w+)$", name)
    if not (variable and isinstance(value, str)):
        return False
    is_opaque = len(value) >= 16 and "/" not in value
    return is_opaque or any(map(names_a_secret, variable[1].split("_")))
