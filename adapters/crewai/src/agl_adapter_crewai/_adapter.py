"""Wraps CrewAI's public entry points.

Its events arrive late and on other threads, and its hooks never hear of a failure, so neither can
say whose turn it is.
"""

import contextlib
from typing import Any

from crewai import Agent, Crew
from crewai.flow.flow_wrappers import FlowMethod
from crewai.lite_agent import LiteAgent
from crewai.tools.base_tool import BaseTool, Tool
from crewai.tools.structured_tool import CrewStructuredTool

from agl.plugin import exclusive, traced


def _role(agent: Any) -> str:
    exclusive(agent)
    # As written: a role with a placeholder keeps one name across tasks.
    return (getattr(agent, "_original_role", None) or agent.role).strip()


def _step(method: Any) -> str | None:
    # CrewAI runs its own agent loop as a flow too.
    flow = getattr(method, "__self__", None)
    return None if getattr(flow, "is_crewai_internal", False) else method.__name__


_TURNS = (
    (Crew, ("kickoff", "akickoff"), exclusive),
    (Agent, ("execute_task", "aexecute_task", "kickoff", "kickoff_async"), _role),
    (LiteAgent, ("kickoff",), _role),
    (FlowMethod, ("__call__",), _step),
)
_TOOLS = (
    (BaseTool, ("run", "arun")),
    (Tool, ("run", "arun")),
    (CrewStructuredTool, ("invoke", "ainvoke")),
)


class CrewAIAdapter:
    conformance = ("agl_adapter_crewai._crew_samples", "agl_adapter_crewai._flow_samples")

    def install(self) -> None:
        self._undo = contextlib.ExitStack()
        for owner, methods, name in _TURNS:
            for method in methods:
                self._undo.enter_context(traced(owner, method, "agent", name))
        for owner, methods in _TOOLS:
            for method in methods:
                self._undo.enter_context(traced(owner, method, "tool", lambda tool: tool.name))

    def uninstall(self) -> None:
        self._undo.close()

    def current_span(self) -> None:
        pass
