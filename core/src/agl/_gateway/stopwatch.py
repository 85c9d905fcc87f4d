"""Measures how long an attempt has waited for the gateway. That time is not the agent's."""

import contextlib
import time
from collections.abc import Iterator

ROUTE = "/v1/waited"


class Stopwatch:
    """Runs while any call is in flight, so calls that overlap count once."""

    def __init__(self) -> None:
        self._in_flight = 0
        self._since = 0.0
        self._earlier = 0.0

    @property
    def seconds(self) -> float:
        return self._earlier + (time.monotonic() - self._since if self._in_flight else 0.0)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._count(1)
        try:
            yield
        finally:
            self._count(-1)

    def _count(self, change: int) -> None:
        self._earlier, self._since = self.seconds, time.monotonic()
        self._in_flight += change
