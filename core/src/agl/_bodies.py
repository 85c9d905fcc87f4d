"""Limits on what arrives over HTTP, checked before anything parses it."""

import itertools
from typing import TYPE_CHECKING

from agl._errors import RequestError

if TYPE_CHECKING:
    from aiohttp import web

MAX_CALL_BYTES = 32 * 2**20
MAX_STORE_BYTES = 128 * 2**20
MAX_DEPTH = 100

_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_STEP = {**dict.fromkeys(b"[{", 1), **dict.fromkeys(b"]}", -1)}


def nests_deeper(json_text: bytes, limit: int) -> bool:
    unescaped = json_text.replace(b"\\\\", b"").replace(b'\\"', b"")
    brackets = b"".join(unescaped.split(b'"')[::2]).translate(None, _NOT_BRACKETS)
    return any(map(limit.__lt__, itertools.accumulate(map(_STEP.__getitem__, brackets))))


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
    return shallow(await read_body(http, limit))


def shallow(json_text: bytes) -> bytes:
    if nests_deeper(json_text, MAX_DEPTH):
        raise RequestError(f"the body nests more than {MAX_DEPTH} levels deep", "body_too_deep")
    return json_text
