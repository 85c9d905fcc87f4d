"""Sample agents of Google's ADK, which always emits spans."""

import asyncio

from google.adk.agents import LlmAgent, RunConfig, SequentialAgent
from google.adk.agents.run_config import StreamingMode
from google.adk.models import Gemini
from google.adk.runners import InMemoryRunner

title = "Google ADK"
library = "google-adk"
settings = {"policy_models": ["gemini-2.5-flash"]}


def connect():
    return Gemini(model="gemini-2.5-flash", client_kwargs={"api_key": "not-a-key"})


async def _run(agent, text, **config):
    runner = InMemoryRunner(agent)
    events = await runner.run_debug(text, run_config=RunConfig(**config), quiet=True)
    return "".join(part.text or "" for part in events[-1].content.parts)


async def answer_async(model, text):
    return await _run(LlmAgent(name="writer", model=model), text)


def answer(model, text):
    return asyncio.run(answer_async(model, text))


async def stream(model, text):
    return await _run(LlmAgent(name="writer", model=model), text, streaming_mode=StreamingMode.SSE)


async def team(model, text):
    members = [LlmAgent(name=name, model=model) for name in ("writer", "critic")]
    return await _run(SequentialAgent(name="team", sub_agents=members), text)


async def use_tool(model, text, lookup):
    return await _run(LlmAgent(name="writer", model=model, tools=[lookup]), text)
