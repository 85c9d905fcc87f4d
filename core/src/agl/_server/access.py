"""Who may read and write a store: those with the token, or with none this machine's own user."""

import contextlib
import hmac
import ipaddress

from aiohttp import web
from aiohttp.typedefs import Handler

from agl._errors import RequestError
from agl._gateway import http


def is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def guarded(token: str | None, handler: Handler) -> Handler:
    async def checked(request: web.Request) -> web.StreamResponse:
        if token:
            given = [key.encode(errors="replace") for key in http.keys_of(request)]
            if not any(hmac.compare_digest(key, token.encode()) for key in given):
                raise RequestError("this route needs the server's token", "invalid_token", 401)
        elif not _is_local(request):
            message = "from a web page or by another name, the server needs a token"
            raise RequestError(message, "invalid_token", 401)
        return await handler(request)

    return checked


def _is_local(request: web.Request) -> bool:
    """Any page in a browser can reach loopback, and a proxy can expose it."""
    host = request.headers.get("Host", "")
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return is_loopback(name) and request.headers.get("Origin") in (None, f"http://{host}")
