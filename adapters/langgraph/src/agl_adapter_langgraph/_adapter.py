"""Turns LangChain's callbacks into spans."""

from contextvars import ContextVar
from typing import Any, NamedTuple
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tracers.context import register_configure_hook
from langgraph.errors import GraphBubbleUp

from agl.plugin import OpenSpan, start_span


class _Run(NamedTuple):
    span: OpenSpan | None
    """Its own, or else the nearest one above it."""
    attributes: dict[str, Any] | None
    """None if the span is not its own."""


class _Tracer(BaseCallbackHandler):
    run_inline = True  # in the caller's context, which knows its attempt

    def __init__(self) -> None:
        self.enabled = False
        self.runs: dict[UUID | None, _Run] = {}

    def on_chain_start(self, serialized: Any, inputs: Any, *, run_id: UUID, **run: Any) -> None:
        node = (run.get("metadata") or {}).get("langgraph_node")
        # All that runs inside a node inherits its metadata, but only the node has the step's tag.
        is_node = node and any(tag.startswith("graph:step:") for tag in run.get("tags") or ())
        if is_node and node != "__start__":
            self._start(run_id, start_span(node, "agent", agent=node), {})
        else:
            self._start(run_id, self.runs.get(run.get("parent_run_id"), _NO_RUN).span, None)

    def on_tool_start(self, serialized: Any, input_str: str, *, run_id: UUID, **run: Any) -> None:
        name = run.get("name") or (serialized or {}).get("name", "tool")
        self._start(run_id, start_span(name, "tool"), {"input": run.get("inputs") or input_str})

    def on_chain_end(self, outputs: Any, *, run_id: UUID, **run: Any) -> None:
        self._end(run_id, {})

    def on_tool_end(self, output: Any, *, run_id: UUID, **run: Any) -> None:
        self._end(run_id, {"output": getattr(output, "content", output)})

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **run: Any) -> None:
        # Interrupts and commands to a parent graph travel as exceptions, and are no failures.
        self._end(run_id, {}, None if isinstance(error, GraphBubbleUp) else error)

    on_tool_error = on_chain_error

    def _start(
        self, run_id: UUID, span: OpenSpan | None, attributes: dict[str, Any] | None
    ) -> None:
        if span:
            self.runs[run_id] = _Run(span, attributes)

    def _end(self, run_id: UUID, more: dict[str, Any], error: BaseException | None = None) -> None:
        span, attributes = self.runs.pop(run_id, _NO_RUN)
        if span and attributes is not None:
            span.end(attributes | more, error)

    @property
    def ignore_chain(self) -> bool:
        return not self.enabled

    @property
    def ignore_agent(self) -> bool:  # LangChain files tools under this
        return not self.enabled

    @property
    def ignore_llm(self) -> bool:  # the gateway records model calls
        return True

    ignore_chat_model = ignore_llm


_NO_RUN = _Run(None, None)
# LangChain cannot take a hook back, so there is one tracer, which is switched on and off.
_tracer = _Tracer()
register_configure_hook(ContextVar("agl_langgraph", default=_tracer), inheritable=True)


class LangGraphAdapter:
    def install(self) -> None:
        _tracer.enabled = True

    def uninstall(self) -> None:
        _tracer.enabled = False
        _tracer.runs.clear()

    def current_span(self) -> OpenSpan | None:
        callbacks = (var_child_runnable_config.get() or {}).get("callbacks")
        return _tracer.runs.get(getattr(callbacks, "parent_run_id", None), _NO_RUN).span
