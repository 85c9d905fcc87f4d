"""Train AI agents as they already are. Plugin authors import from `agl.plugin`."""

from typing import TYPE_CHECKING, Any

from agl._agent import rollout
from agl._base_urls import watch_clients as _watch_clients
from agl._emit import agent, emit_exception, emit_message, emit_object, emit_reward, span
from agl._errors import AGLError, UsageError
from agl._types import LLM, PromptTemplate

if TYPE_CHECKING:
    from agl._trainer import Trainer

__all__ = [
    "LLM",
    "AGLError",
    "PromptTemplate",
    "Trainer",
    "UsageError",
    "agent",
    "emit_exception",
    "emit_message",
    "emit_object",
    "emit_reward",
    "rollout",
    "span",
]

_watch_clients()


def __getattr__(name: str) -> Any:
    # Agent files import agl too, and should not pay for a web server.
    if name == "Trainer":
        from agl._trainer import Trainer

        return Trainer
    raise AttributeError(f"module 'agl' has no attribute {name!r}")
