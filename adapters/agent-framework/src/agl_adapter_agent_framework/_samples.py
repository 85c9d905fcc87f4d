"""Sample agents for agl-conformance."""

import asyncio
from collections.abc import Callable

from agent_framework import Agent, WorkflowBuilder
from agent_framework.openai import OpenAIChatClient as Client

title = "Microsoft Agent Framework"
library = "agent-framework-core"


def connect() -> Client:
    return Client(model="gpt-4.1-mini")


async def answer_async(client: Client, text: str) -> str:
    return (await Agent(client, name="writer").run(text)).text


def answer(client: Client, text: str) -> str:
    return asyncio.run(answer_async(client, text))


async def stream(client: Client, text: str) -> str:
    updates = Agent(client, name="writer").run(text, stream=True)
    return "".join([update.text async for update in updates])


async def team(client: Client, text: str) -> str:
    writer, critic = Agent(client, name="writer"), Agent(client, name="critic")
    workflow = WorkflowBuilder(start_executor=writer).add_edge(writer, critic).build()
    return (await workflow.run(text)).get_outputs()[-1].text


async def use_tool(client: Client, text: str, lookup: Callable[[str], str]) -> str:
    return (await Agent(client, name="writer", tools=[lookup]).run(text)).text
