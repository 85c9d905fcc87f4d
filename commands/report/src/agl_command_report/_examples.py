"""The tasks whose score moved most, each with its conversation before and after."""

import contextlib
import json
import re
from typing import Any

from agl.plugin import Message, StoredRun, masked_settings

Json = dict[str, Any]
_MOST_CHARACTERS = 2000
_MOST_MESSAGES = 24
_IMAGE_BYTES = 5 * 10**6  # in all, so that the page fits an e-mail
_IMAGE = re.compile(r"agl-image:[\w./:-]+")


class Examples:
    def __init__(self, run: StoredRun, most: int) -> None:
        self._run, self._most, self._room = run, most, _IMAGE_BYTES

    async def of(self, comparison: Any) -> Json:
        """For "Fixed" and "Broken", how many tasks were, and the first few."""
        moved = sorted(comparison.moved.items(), key=lambda each: -abs(each[1][1] - each[1][0]))
        found = {}
        for kind, rose in (("Fixed", True), ("Broken", False)):
            own = [(row, means) for row, means in moved if (means[1] > means[0]) == rose]
            shown = [await self._task(comparison, *each) for each in own[: self._most]]
            found[kind] = {"count": len(own), "shown": shown}
        return found

    async def _task(self, comparison: Any, row: int, means: tuple[float, float]) -> Json:
        sides, size = [], comparison.after.score.samples
        for scored, mean in zip((comparison.before, comparison.after), means, strict=True):
            rows = range(row * size, min((row + 1) * size, len(scored.returns)))
            # Of several samples, the most typical.
            _, index = min(
                (abs(value - mean), n) for n in rows if (value := scored.returns[n]) is not None
            )
            rollout = scored.rollouts[index]
            said = (await self._run.trajectory(rollout)).conversation()
            if (more := len(said) - _MOST_MESSAGES) > 0:
                gap = {"role": "", "content": f"[{more} messages are left out]"}
                said[_MOST_MESSAGES // 2 : -_MOST_MESSAGES // 2] = [gap]
            messages = [await self._message(each) for each in said]
            error = rollout.reason and f"{rollout.reason}: {rollout.error or ''}".splitlines()[0]
            sides.append({"mean": mean, "messages": messages, "error": _short(error or "")})
        task = masked_settings(comparison.after.rollouts[row * size].task)
        fields = {name: _short(value) for name, value in task.items()}
        title = fields.get("question") or max(fields.values(), key=len, default="")
        return {"title": title, "fields": fields, "sides": sides}

    async def _message(self, message: Message) -> Json:
        content, images = message.get("content") or "", []
        parts = [{"text": content}] if isinstance(content, str) else content
        for reference in _IMAGE.findall(str([part.get("image_url") for part in parts])):
            with contextlib.suppress(KeyError):
                if len(url := await self._run.image(reference)) <= self._room:
                    self._room -= len(url)
                    images.append(url)
        lines = [_short(part.get("text", "[an attachment]")) for part in parts]
        for call in (each["function"] for each in message.get("tool_calls") or ()):
            lines.append(f"{call['name']}({_short(call.get('arguments') or '')})")
        return {"role": message["role"], "text": "\n".join(filter(None, lines)), "images": images}


def _short(value: Any) -> str:
    """Masked first: half of a key would not be known for one."""
    parsed = value
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        parsed = json.loads(value)  # a field named like a secret is found only in an object
    if (masked := masked_settings(parsed)) != parsed:
        value = masked
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if (more := len(text) - _MOST_CHARACTERS) <= 0:
        return text
    half = _MOST_CHARACTERS // 2
    return f"{text[:half]}\n[{more} characters are left out]\n{text[-half:]}"
