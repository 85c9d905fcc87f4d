"""Sample agents for agl-conformance."""

import asyncio
from collections.abc import Callable

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.messages import ModelClientStreamingChunkEvent
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_ext.models.openai import OpenAIChatCompletionClient as Client

title = "AutoGen AgentChat"
library = "autogen-agentchat"


def connect() -> Client:
    return Client(model="gpt-4.1-mini")


async def answer_async(client: Client, text: str) -> str:
    return (await AssistantAgent("writer", client).run(task=text)).messages[-1].to_text()


def answer(client: Client, text: str) -> str:
    return asyncio.run(answer_async(client, text))


async def stream(client: Client, text: str) -> str:
    events = AssistantAgent("writer", client, model_client_stream=True).run_stream(task=text)
    return "".join([e.content async for e in events if type(e) is ModelClientStreamingChunkEvent])


async def team(client: Client, text: str) -> str:
    writer, critic = AssistantAgent("writer", client), AssistantAgent("critic", client)
    result = await RoundRobinGroupChat([writer, critic], max_turns=2).run(task=text)
    return result.messages[-1].to_text()


async def use_tool(client: Client, text: str, lookup: Callable[[str], str]) -> str:
    writer = AssistantAgent("writer", client, tools=[lookup], max_tool_iterations=2)
    return (await writer.run(task=text)).messages[-1].to_text()
