"""Sample agents on the Agents SDK, for agl-conformance."""

from collections.abc import Callable

from agents import Agent, RunConfig, Runner, function_tool, set_tracing_disabled

set_tracing_disabled(True)

title = "OpenAI Agents SDK"
library = "openai-agents"


def connect() -> Agent[None]:
    return Agent(name="writer")


def answer(writer: Agent[None], text: str) -> str:
    return Runner.run_sync(writer, text).final_output


async def answer_async(writer: Agent[None], text: str) -> str:
    result = await Runner.run(writer, text, run_config=RunConfig(tracing_disabled=True))
    return result.final_output


async def stream(writer: Agent[None], text: str) -> str:
    events = Runner.run_streamed(writer, text).stream_events()
    raw = [event.data async for event in events if event.type == "raw_response_event"]
    return "".join(each.delta for each in raw if each.type == "response.output_text.delta")


async def team(writer: Agent[None], text: str) -> str:
    return (await Runner.run(writer.clone(handoffs=[Agent(name="critic")]), text)).final_output


async def use_tool(writer: Agent[None], text: str, lookup: Callable[[str], str]) -> str:
    return (await Runner.run(writer.clone(tools=[function_tool(lookup)]), text)).final_output
