"""Turns LangChain's callbacks into spans."""

import functools
from contextvars import ContextVar
from typing import Any, NamedTuple
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables import Runnable
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tracers.context import register_configure_hook
from langgraph.errors import GraphBubbleUp

from agl.plugin import OpenSpan, start_span


class _Run(NamedTuple):
    span: OpenSpan | None
    """Its own, or else the nearest one above it."""
    attributes: dict[str, Any] | None
    """None if the span is not its own."""
    node: str | None = None
    """The name of the graph node or named agent that it is part of."""
    agent: str | None = None
    """The name that `create_agent` was given, inside such an agent."""


@functools.lru_cache(1024)
def _is_user_chosen(name: str) -> bool:
    """False for a Runnable's class name, which is the default name of a chain."""

    def has(kind: type) -> bool:
        return kind.__name__ == name or any(map(has, type.__subclasses__(kind)))

    return not (name.startswith(("Runnable", "LangGraph")) or has(Runnable))


class _Tracer(BaseCallbackHandler):
    run_inline = True  # in the caller's context, which knows its attempt

    def __init__(self) -> None:
        self.enabled = False
        self.runs: dict[UUID | None, _Run] = {}

    def on_chain_start(self, serialized: Any, inputs: Any, *, run_id: UUID, **run: Any) -> None:
        outer, metadata = (
            self.runs.get(run.get("parent_run_id"), _NO_RUN),
            run.get("metadata") or {},
        )
        name, agent = run.get("name") or "", metadata.get("lc_agent_name")
        # All that runs inside a node inherits its metadata, but only the node has the step's tag.
        is_node = any(tag.startswith("graph:step:") for tag in run.get("tags") or ())
        if agent and agent != outer.agent:
            self._start(run_id, _Run(start_span(agent, "agent", agent=agent), {}, agent, agent))
        elif is_node and name != "__start__" and not agent:
            path = f"{outer.node}/{name}" if outer.node else name
            self._start(run_id, _Run(start_span(path, "agent", agent=path), {}, path))
        elif name and "langgraph_node" not in metadata and _is_user_chosen(name):
            self._start(run_id, _Run(start_span(name, "agent", agent=name), {}))
        else:
            self._start(run_id, outer._replace(attributes=None))

    def on_tool_start(self, serialized: Any, input_str: str, *, run_id: UUID, **run: Any) -> None:
        outer = self.runs.get(run.get("parent_run_id"), _NO_RUN)
        span = start_span(run.get("name") or (serialized or {}).get("name", "tool"), "tool")
        attributes = {"input": run.get("inputs") or input_str}
        self._start(run_id, outer._replace(span=span, attributes=attributes))

    def on_chain_end(self, outputs: Any, *, run_id: UUID, **run: Any) -> None:
        self._end(run_id, {})

    def on_tool_end(self, output: Any, *, run_id: UUID, **run: Any) -> None:
        self._end(run_id, {"output": getattr(output, "content", output)})

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **run: Any) -> None:
        # Interrupts and commands to a parent graph travel as exceptions, and are no failures.
        self._end(run_id, {}, None if isinstance(error, GraphBubbleUp) else error)

    on_tool_error = on_chain_error

    def _start(self, run_id: UUID, run: _Run) -> None:
        if run.span:
            self.runs[run_id] = run

    def _end(self, run_id: UUID, more: dict[str, Any], error: BaseException | None = None) -> None:
        run = self.runs.pop(run_id, _NO_RUN)
        if run.span and run.attributes is not None:
            run.span.end(run.attributes | more, error)

    @property
    def ignore_chain(self) -> bool:
        return not self.enabled

    @property
    def ignore_agent(self) -> bool:  # LangChain files tools under this
        return not self.enabled

    @property
    def ignore_llm(self) -> bool:  # the gateway records model calls
        return True

    @property
    def ignore_chat_model(self) -> bool:
        return True


_NO_RUN = _Run(None, None)
# LangChain cannot take a hook back, so there is one tracer, which is switched on and off.
_tracer = _Tracer()
register_configure_hook(ContextVar("agl_langgraph", default=_tracer), inheritable=True)


class LangGraphAdapter:
    conformance = ("agl_adapter_langgraph._graph_samples", "agl_adapter_langgraph._chain_samples")

    def install(self) -> None:
        _tracer.enabled = True

    def uninstall(self) -> None:
        _tracer.enabled = False
        _tracer.runs.clear()

    def current_span(self) -> OpenSpan | None:
        callbacks = (var_child_runnable_config.get() or {}).get("callbacks")
        return _tracer.runs.get(getattr(callbacks, "parent_run_id", None), _NO_RUN).span
