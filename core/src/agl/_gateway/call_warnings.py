"""Warnings about the agent's model calls. Each is logged once."""

import logging
from collections.abc import Iterable

from agl._contracts.chat import Choice

logger = logging.getLogger("agl")
_MOST_FIELDS = 200  # an agent may make up names without end


class CallWarnings:
    def __init__(self) -> None:
        self._logged: set[str] = set()
        self._first_model: str | None = None
        self._parsed = self._unparsed = 0
        self._example = ""

    def once(self, message: str, key: str | None = None) -> None:
        if (key := key or message) not in self._logged:
            self._logged.add(key)
            logger.warning("%s", message)

    def ignored(self, fields: Iterable[str], why: str = "have no effect on this model") -> None:
        new = [name for name in dict.fromkeys(fields) if name not in self._logged]
        if new := new[: max(_MOST_FIELDS - len(self._logged), 0)]:
            self._logged.update(new)
            logger.warning("These fields of the agent's request %s: %.500s.", why, ", ".join(new))

    def asked_for(self, model: str | None) -> None:
        self._first_model = self._first_model or model
        if model and model != self._first_model:
            self.once(
                "The agent asks for several models, and this run's model answers for them all. "
                "To keep one apart, such as a judge, give its client a base_url."
            )

    def replied(self, choice: Choice) -> None:
        self._parsed += bool(choice.message.get("tool_calls"))
        self._unparsed += choice.unparsed
        # Prefer an example that was not cut off: it shows the format error.
        if choice.unparsed and (not self._example or choice.finish_reason != "length"):
            self._example = str(choice.message.get("content"))

    def rollouts_ended(self) -> None:
        self._first_model = None
        if self._unparsed:
            self.once(
                f"{self._unparsed} of the {self._parsed + self._unparsed} replies that tried a "
                "tool call did not parse, and reached the agent as text. One is "
                f"{self._example[:400]!r}. `agl triplets RUN --text` shows them all.",
                "unparsed calls",
            )
