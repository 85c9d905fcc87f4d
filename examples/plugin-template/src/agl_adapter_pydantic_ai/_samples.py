"""The kit: tiny agents that agl-conformance runs. None of them mentions AGL."""

from collections.abc import Callable

from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel as Model

title = "Pydantic AI"
library = "pydantic-ai-slim"


def connect() -> Model:
    """What a user would build at import time, with no base URL."""
    return Model("gpt-4.1-mini")


def answer(model: Model, text: str) -> str:
    return Agent(model, name="writer").run_sync(text).output


async def answer_async(model: Model, text: str) -> str:
    return (await Agent(model, name="writer").run(text)).output


async def stream(model: Model, text: str) -> str:
    async with Agent(model, name="writer").run_stream(text) as result:
        return "".join([piece async for piece in result.stream_text(delta=True)])


async def team(model: Model, text: str) -> str:
    draft = await answer_async(model, text)
    return (await Agent(model, name="critic").run(draft)).output


async def use_tool(model: Model, text: str, lookup: Callable[[str], str]) -> str:
    return (await Agent(model, name="writer", tools=[lookup]).run(text)).output
