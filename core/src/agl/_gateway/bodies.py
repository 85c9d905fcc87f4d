"""Limits on what arrives over HTTP, checked before anything parses it."""

from typing import TYPE_CHECKING

from agl._contracts.errors import RequestError
from agl._contracts.nesting import MAX_DEPTH, is_deeper, structure_of

if TYPE_CHECKING:
    from aiohttp import web

MAX_CALL_BYTES = 32 * 2**20
MAX_STORE_BYTES = 128 * 2**20
# Once parsed, a tiny value such as [] takes about fifty times its bytes in memory.
MAX_CALL_VALUES = 200_000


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
    return check_json_limits(
        await read_body(http, limit), MAX_CALL_VALUES if limit == MAX_CALL_BYTES else limit
    )


def check_json_limits(json_text: bytes, max_values: int = 10 * MAX_CALL_VALUES) -> bytes:
    structure = structure_of(json_text)
    if len(structure) - structure.count(b"]") - structure.count(b"}") > max_values:
        raise RequestError(f"the body holds over {max_values:,} values", "body_too_large", 413)
    if is_deeper(structure, MAX_DEPTH):
        raise RequestError(f"the body nests more than {MAX_DEPTH} levels deep", "body_too_deep")
    return json_text
