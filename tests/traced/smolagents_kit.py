"""Sample agents, traced by OpenInference into a provider that is not the global one."""

import asyncio

from openinference.instrumentation.smolagents import SmolagentsInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from smolagents import LogLevel, OpenAIModel, ToolCallingAgent, tool

title = "smolagents"
library = "smolagents"

SmolagentsInstrumentor().instrument(tracer_provider=TracerProvider())


def connect():
    return OpenAIModel("gpt-4.1-mini")


def answer(model, text, name="writer", tools=(), **options):
    agent = ToolCallingAgent([*tools], model, name=name, verbosity_level=LogLevel.OFF, **options)
    return str(agent.run(text))


async def answer_async(model, text):
    return await asyncio.to_thread(answer, model, text)


def stream(model, text):
    return answer(model, text, stream_outputs=True)


def team(model, text):
    return answer(model, answer(model, text), "critic")


def use_tool(model, text, lookup):
    find = lookup

    @tool
    def lookup(key: str) -> str:
        """Look up a key.

        Args:
            key: The key.
        """
        return find(key)

    return answer(model, text, tools=[lookup])
