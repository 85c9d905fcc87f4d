"""The one retry policy: obey Retry-After, or else back off exponentially."""

import contextlib
import email.utils
import math
import random
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from agl._contracts.errors import EngineError, UsageError

if TYPE_CHECKING:
    import tenacity

_JITTER = random.SystemRandom()  # the agent may have seeded the module's own numbers


class TransientError(EngineError):
    """A temporary failure. `headers` are the response's, which may hold Retry-After."""

    def __init__(self, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.wait = _retry_after(headers or {})


def retrying(
    errors: type[Exception] | tuple[type[Exception], ...] = TransientError,
    *,
    retries: float = math.inf,
    seconds: float = math.inf,
    pauses: tuple[float, float] = (0.5, 30.0),
    max_retry_wait: float = 120.0,
) -> "tenacity.AsyncRetrying":
    """Use it as `await retrying(...)(function, *arguments)`. The last error is raised as it is."""
    import tenacity  # every plugin imports this module, and few retry

    backoff = tenacity.wait_exponential(pauses[0], max=pauses[1])

    def wait(state: tenacity.RetryCallState) -> float:
        error = state.outcome and state.outcome.exception()
        if not isinstance(error, TransientError) or error.wait is None:
            return backoff(state) * _JITTER.uniform(0.5, 1)
        if error.wait > max_retry_wait:
            raise UsageError(f"{error}; it asks to wait {error.wait:.0f} s: raise max_retry_wait")
        return error.wait

    return tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type(errors),
        stop=lambda state: (
            state.attempt_number > retries or (state.seconds_since_start or 0) > seconds
        ),
        wait=wait,
        reraise=True,
    )


def _retry_after(headers: Mapping[str, str]) -> float | None:
    """In seconds. Retry-After is a number of them, or a date."""
    headers = {name.lower(): value for name, value in headers.items()}
    for name, unit in (("retry-after-ms", 1e-3), ("retry-after", 1.0)):
        with contextlib.suppress(KeyError, ValueError):
            if math.isfinite(seconds := float(headers[name]) * unit):
                return max(seconds, 0.0)
    with contextlib.suppress(KeyError, ValueError):
        date = email.utils.parsedate_to_datetime(headers["retry-after"])
        return max(date.timestamp() - time.time(), 0.0)
    return None
