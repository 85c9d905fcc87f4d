"""How a plugin serves HTTP as AGL does: its errors, its limits, and who may call."""

import contextlib
import hmac
import ipaddress
import os
from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol, runtime_checkable

from aiohttp import web
from aiohttp.typedefs import Handler

from agl._contracts.errors import RequestError, UsageError
from agl._contracts.store import Store
from agl._gateway import bodies, http
from agl._storage.opening import TOKEN_VARIABLE


class HTTPService:
    """Requires the token in AGL_TOKEN. With no token, it takes only local requests."""

    read_json = staticmethod(bodies.read_json)
    """A request's body, once it is known not to be too large or too deep."""

    def __init__(self, host: str, *ports: int | None) -> None:
        """Raises UsageError if it would be open to others with no token."""
        self.host = host
        token = self._token = os.environ.get(TOKEN_VARIABLE)
        if not (token or _is_loopback(host)):
            raise UsageError(
                f"--host {host} is open to others, and needs a token: set {TOKEN_VARIABLE}, "
                "to the output of `openssl rand -hex 32` for example"
            )
        if token and not (token.isascii() and token.isprintable()):
            raise UsageError("the token holds a line break or a letter that is not ASCII")
        if token and token != token.strip():
            raise UsageError("the token begins or ends with a space")
        if not all(0 <= (port or 0) < 2**16 for port in ports):
            raise UsageError("a port is a number from 0 to 65535")

    def guarded(self, handler: Handler) -> Handler:
        async def checked(request: web.Request) -> web.StreamResponse:
            if token := self._token:
                given = [key.encode(errors="replace") for key in http.keys_of(request)]
                if not any(hmac.compare_digest(key, token.encode()) for key in given):
                    raise RequestError("this route needs the server's token", "invalid_token", 401)
            elif not _is_local(request):
                message = "from a web page or by another name, the server needs a token"
                raise RequestError(message, "invalid_token", 401)
            return await handler(request)

        return checked

    def serving(
        self, routes: Iterable[web.RouteDef], port: int
    ) -> AbstractAsyncContextManager[str]:
        """Yields the URL. Port 0 is any that is free. A RequestError becomes an HTTP error."""
        app = web.Application(middlewares=[http.errors])
        app.add_routes(routes)
        return http.serving(app, self.host, port)


def _is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _is_local(request: web.Request) -> bool:
    """Any page in a browser can reach loopback, and a proxy can expose it."""
    host = request.headers.get("Host", "")
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return _is_loopback(name) and request.headers.get("Origin") in (None, f"http://{host}")


@runtime_checkable
class AddsRoutes(Protocol):
    """A command whose pages `agl serve` shows too."""

    def routes(self, store: Store, service: HTTPService) -> list[web.RouteDef]: ...

    def operations(self) -> list[tuple[str, str, Any]]:
        """For the OpenAPI document: (a path, what it does, its body's pydantic model or None)."""
        ...
