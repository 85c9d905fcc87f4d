"""Limits on what arrives over HTTP, checked before anything parses it."""

import itertools
from typing import TYPE_CHECKING

from agl._errors import RequestError

if TYPE_CHECKING:
    from aiohttp import web

MAX_CALL_BYTES = 32 * 2**20
MAX_STORE_BYTES = 128 * 2**20
MAX_DEPTH = 100
# Parsed, a value takes some fifty times the bytes of an empty one.
MAX_CALL_VALUES = 200_000

_NOT_STRUCTURE = bytes(set(range(256)) - set(b"[]{},"))
_STEP = {**dict.fromkeys(b"[{", 1), **dict.fromkeys(b"]}", -1)}


def _structure(json_text: bytes) -> bytes:
    """The brackets and commas that stand outside strings."""
    unescaped = json_text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(None, _NOT_STRUCTURE.replace(b'"', b"")).replace(b'""', b"")
    return b"".join(marks.split(b'"')[::2])


def nests_deeper(json_text: bytes, limit: int) -> bool:
    return _nests_deeper(_structure(json_text), limit)


def _nests_deeper(structure: bytes, limit: int) -> bool:
    depths = itertools.accumulate(map(_STEP.__getitem__, structure.translate(None, b",")))
    return any(map(limit.__lt__, depths))


async def read_body(http: "web.Request", limit: int = MAX_CALL_BYTES) -> bytes:
    too_large = RequestError(f"the body is over {limit // 2**20} MB", "body_too_large", 413)
    if (http.content_length or 0) > limit:
        raise too_large
    body = bytearray()
    try:
        async for chunk in http.content.iter_any():
            body += chunk
            if len(body) > limit:  # chunked or compressed
                raise too_large
    except RequestError:
        raise
    except Exception:
        raise RequestError("the body is cut short, or not in its Content-Encoding") from None
    return bytes(body)


async def read_json(http: "web.Request", limit: int = MAX_CALL_BYTES) -> bytes:
    return shallow(
        await read_body(http, limit), MAX_CALL_VALUES if limit == MAX_CALL_BYTES else limit
    )


def shallow(json_text: bytes, max_values: int = 10 * MAX_CALL_VALUES) -> bytes:
    structure = _structure(json_text)
    if len(structure) - structure.count(b"]") - structure.count(b"}") > max_values:
        raise RequestError(f"the body holds over {max_values:,} values", "body_too_large", 413)
    if _nests_deeper(structure, MAX_DEPTH):
        raise RequestError(f"the body nests more than {MAX_DEPTH} levels deep", "body_too_deep")
    return json_text
