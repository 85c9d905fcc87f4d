"""Tells a transient failure, such as a tool's 503, from one that a reply may have caused.

It matches class names, since it must not import the agent's libraries.
"""

import asyncio
import errno
import re
import traceback
from collections.abc import Iterator

from agl._contracts.errors import Retry

RETRY_EXIT_CODE = 75  # EX_TEMPFAIL

_CLASSES = re.compile(
    r"(API|Client|Server|Endpoint|New)?Connect(ion|or)?(Reset|Refused|Aborted)?(Error|Timeout)"
    r"|(API|Server|Read|Write|Pool|Connect)Timeout(Error)?|RemoteProtocolError|NetworkError"
    r"|(Server|Remote)Disconnected(Error)?|IncompleteRead|ClientPayloadError|gaierror"
    r"|RateLimitError"
)
_ERRNOS = (errno.ETIMEDOUT, errno.ENETUNREACH, errno.EHOSTUNREACH, errno.ENETDOWN)
_NETWORK_MODULES = {"socket", "ssl", "http", "urllib3", "httpx", "httpcore", "aiohttp"}
_SOCKET_TIMEOUT = re.compile(r"(The \w+ operation )?timed out")
_GRPC_CODES = ("UNAVAILABLE", "DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED")
# How urllib, requests, httpx, aiohttp and the model providers' SDKs begin their messages.
_STATUS = re.compile(
    r"(HTTP Error |Error code: |(Server|Client) error '|(?=\d+( \w+ Error|, message=)))"
    r"(429|5\d\d)\b"
)


def is_transient(error: BaseException) -> bool:
    """Whether its chain holds agl.Retry, a connection error, a network time-out, a 429 or a 5xx."""
    return any(map(_is_transient, chain_of(error)))


async def back_off(tries: int) -> None:
    """Gives a service time to recover: 0.1 s, and twice as long each time, up to 13."""
    await asyncio.sleep(0.1 * 2 ** min(tries - 1, 7))


def is_transient_line(last_line: str) -> bool:
    """The same, for the line with which a Python program's traceback ends."""
    name, _, message = last_line.partition(": ")
    short = name.rpartition(".")[2]
    return bool(
        (short == "Retry" and name.startswith("agl."))
        or _CLASSES.fullmatch(short)
        or (short.endswith("Error") and _STATUS.match(message))
        or (short == "TimeoutError" and _SOCKET_TIMEOUT.fullmatch(message))
        or (short == "URLError" and re.search(r"\[Errno|timed out", message))
    )


def chain_of(error: BaseException) -> Iterator[BaseException]:
    """The error, and all that its traceback would show: causes, contexts and a group's members."""
    waiting, seen = [error], set()
    while waiting:
        if id(each := waiting.pop()) in seen:
            continue
        seen.add(id(each))
        yield each
        earlier = each.__cause__ or (None if each.__suppress_context__ else each.__context__)
        waiting += [] if earlier is None else [earlier]
        waiting += each.exceptions if isinstance(each, BaseExceptionGroup) else ()


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, BrokenPipeError):  # as when a program that the model wrote ends early
        return False
    if isinstance(error, Retry) or getattr(error, "errno", None) in _ERRNOS:
        return True
    if isinstance(error, TimeoutError) and _waited_for_network(error):
        return True
    named = any(_CLASSES.fullmatch(kind.__name__) for kind in type(error).__mro__)
    return named or _has_busy_status(error)


def _waited_for_network(error: TimeoutError) -> bool:
    """A checker that runs the model's code raises TimeoutError too, and that is the policy's."""
    frames = (f for each in chain_of(error) for f, _ in traceback.walk_tb(each.__traceback__))
    modules = {str(frame.f_globals.get("__name__")).partition(".")[0] for frame in frames}
    return bool(modules & _NETWORK_MODULES or _SOCKET_TIMEOUT.fullmatch(str(error)))


def _has_busy_status(error: BaseException) -> bool:
    try:
        response = getattr(error, "response", None)
        if isinstance(response, dict):  # botocore's
            statuses = [response.get("ResponseMetadata", {}).get("HTTPStatusCode")]
        else:
            names = ("status_code", "status", "http_status", "code")
            statuses = [getattr(each, name, None) for each in (error, response) for name in names]
        if callable(code := getattr(error, "code", None)):
            return getattr(code(), "name", None) in _GRPC_CODES
    except Exception:  # a property of the agent's own class
        return False
    numbers = [] if isinstance(error, SystemExit) else [s for s in statuses if isinstance(s, int)]
    return any(status == 429 or 500 <= status < 600 for status in numbers)
