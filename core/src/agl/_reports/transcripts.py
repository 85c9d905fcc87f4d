"""A run's model calls as text, for people to read."""

import functools
import logging
import re
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

from agl._contracts.capabilities import Decodes
from agl._contracts.chat import Message
from agl._contracts.engine import EngineSpec
from agl._contracts.errors import UsageError
from agl._contracts.options import options_of
from agl._contracts.registry import load_plugin
from agl._contracts.rollouts import Mode, Rollout
from agl._contracts.trajectories import Span
from agl._reports.run_contents import counted, opened
from agl._storage.lineage import resolve_model

logger = logging.getLogger("agl")

Decode = Callable[[list[int]], str]
# Escaped, since a reply could use these to control the terminal.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


async def transcripts(path: Path, mode: Mode | None, step: int | None) -> AsyncIterator[str]:
    """Each call's tokens, decoded. Where the tokenizer is on a server, its messages instead."""
    async with opened(path) as (folder, store):
        decoder = functools.cache(functools.partial(_decoder, folder.record.get("pins", {})))
        trained = folder.record.get("settings", {}).get("model")
        async for trajectory in counted(store, folder.id, mode, step):
            rollout = trajectory.rollout
            model = await store.resource(folder.id, "llm", rollout.resources["llm"])
            name = model.value if rollout.mode == "eval" else trained or model.value
            decode = decoder(folder.record.get("engine"), name)
            for number, call in enumerate(trajectory.calls, 1):
                text = _transcript(rollout, number, call, decode)
                yield _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def _decoder(pins: dict[str, str], engine: str | None, model: str) -> Decode | None:
    try:
        engine_class = engine and load_plugin("engine", engine)
        if not (engine_class and issubclass(engine_class, Decodes)):
            return None
        spec = EngineSpec(resolve_model(model), device="cpu", pins=pins)
        build: Any = engine_class
        return build(spec, options_of(engine_class)()).decode
    except UsageError as error:
        logger.warning("Showing messages, since the tokens cannot be decoded: %s", error)
        return None


def _transcript(rollout: Rollout, number: int, call: Span, decode: Decode | None) -> str:
    fields, agent = call.model_call, f", agent {call.agent}" if call.agent else ""
    lines = [
        f"=== rollout {rollout.id} ({rollout.mode}, step {rollout.step}, "
        f"reward {rollout.reward}), call {number}{agent}",
        "--- prompt",
        decode(fields["prompt_ids"]) if decode else "\n".join(map(_as_text, fields["messages"])),
    ]
    for choice in fields["choices"]:
        reply = decode(choice["token_ids"]) if decode else _as_text(choice["message"])
        lines += [f"--- reply ({choice['finish_reason']})", reply]
    return "\n".join(lines) + "\n"


def _as_text(message: Message) -> str:
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "\n".join(part.get("text") or f"[{part['type']}]" for part in content)
    thought = message.get("reasoning_content")
    calls = [call["function"] for call in message.get("tool_calls") or ()]
    parts = [thought and f"(thinking) {thought}", content]
    parts += [f"{call['name']}({call.get('arguments')})" for call in calls]
    return f"{message['role']}: " + "\n".join(filter(None, parts))
