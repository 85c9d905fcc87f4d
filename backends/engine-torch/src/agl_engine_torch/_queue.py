"""How long each conversation has waited for the engine, which its time limit leaves out."""

import contextlib
import time
from collections.abc import Iterator

from agl_engine_torch._sampler import Reply

_REMEMBERED = 16384


class QueueTimes:
    def __init__(self) -> None:
        self._seconds: dict[str, float] = {}
        self._calls: dict[str, list[tuple[float, list[Reply]]]] = {}
        """Each with the seconds counted when it came, so calls that wait together count once."""

    @contextlib.contextmanager
    def watching(self, conversation: str, replies: list[Reply]) -> Iterator[None]:
        call = (self.seconds(conversation), replies)
        self._calls.setdefault(conversation, []).append(call)
        try:
            yield
        finally:
            seconds = self.seconds(conversation)
            self._calls[conversation].remove(call)
            if not self._calls[conversation]:
                del self._calls[conversation]
            self._seconds.pop(conversation, None)
            self._seconds[conversation] = seconds
            if len(self._seconds) > _REMEMBERED:
                del self._seconds[next(iter(self._seconds))]

    def seconds(self, conversation: str) -> float:
        now, calls = time.monotonic(), self._calls.get(conversation, ())
        running = (before + reply.waited(now) for before, replies in calls for reply in replies)
        return max(self._seconds.get(conversation, 0.0), max(running, default=0.0))
