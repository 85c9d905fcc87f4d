"""Train AI agents as they already are. Plugin authors import from `agl.plugin`."""

from typing import TYPE_CHECKING, Any

from agl._contracts.chat import LLM
from agl._contracts.errors import AGLError, Retry, UsageError
from agl._contracts.prompts import PromptTemplate
from agl._tracing.base_urls import watch_clients as _watch_clients
from agl._tracing.emit import agent, emit_exception, emit_message, emit_object, emit_reward, span
from agl._tracing.parameters import rollout

if TYPE_CHECKING:
    from agl._training.trainer import Trainer

__all__ = [
    "LLM",
    "AGLError",
    "PromptTemplate",
    "Retry",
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
        from agl._training.trainer import Trainer

        return Trainer
    raise AttributeError(f"module 'agl' has no attribute {name!r}")
