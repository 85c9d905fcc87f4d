"""Sample crews for agl-conformance."""

import os
from collections.abc import Callable
from typing import Any

from crewai import LLM, Agent, Crew, Task
from crewai.tools import tool
from crewai.types.streaming import CrewStreamingOutput

os.environ.update(CREWAI_DISABLE_TELEMETRY="true", CREWAI_TRACING_ENABLED="false")

title = "CrewAI crews"
library = "crewai"


def connect() -> LLM:
    return LLM(model="gpt-4.1-mini")


def agent(client: LLM, role: str, **options: Any) -> Agent:
    return Agent(role=role, goal="Help.", backstory="Brief.", llm=client, **options)


def _crew(text: str, *agents: Agent, **options: Any) -> Crew:
    tasks = [Task(description=text, expected_output="A line.", agent=each) for each in agents]
    return Crew(agents=list(agents), tasks=tasks, **options)


def answer(client: LLM, text: str) -> str:
    return str(_crew(text, agent(client, "writer")).kickoff())


async def answer_async(client: LLM, text: str) -> str:
    return str(await _crew(text, agent(client, "writer")).akickoff())


def stream(client: LLM, text: str) -> str:
    # Streaming switches the LLM object over for good, so this crew has its own.
    chunks = _crew(text, agent(connect(), "writer"), stream=True).kickoff()
    assert isinstance(chunks, CrewStreamingOutput)
    return "".join(chunk.content for chunk in chunks)


def team(client: LLM, text: str) -> str:
    return str(_crew(text, agent(client, "writer"), agent(client, "critic")).kickoff())


def use_tool(client: LLM, text: str, lookup: Callable[[str], str]) -> str:
    return str(_crew(text, agent(client, "writer", tools=[tool(lookup)])).kickoff())
