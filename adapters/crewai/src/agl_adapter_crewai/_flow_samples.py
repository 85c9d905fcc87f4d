"""Sample flows for agl-conformance."""

from collections.abc import Callable
from typing import Any

from crewai import LLM
from crewai.flow.flow import Flow, listen, start
from crewai.tools import tool

from agl_adapter_crewai._crew_samples import agent, connect

title = "CrewAI flows"
library = "crewai"


def _flow(step: Callable[[], Any]) -> Flow[Any]:
    class OneStep(Flow[Any]):
        @start()
        def writer(self) -> Any:
            return step()

    return OneStep()


def answer(client: LLM, text: str) -> str:
    return str(_flow(lambda: client.call(text)).kickoff())


async def answer_async(client: LLM, text: str) -> str:
    return str(await _flow(lambda: client.acall(text)).kickoff_async())


def stream(client: LLM, text: str) -> str:
    streaming = connect()
    streaming.stream = True
    return answer(streaming, text)


def team(client: LLM, text: str) -> str:
    class Review(Flow[Any]):
        @start()
        def writer(self) -> Any:
            return client.call(text)

        @listen(writer)
        async def check(self, draft: str) -> Any:
            return await agent(client, "critic").kickoff_async(draft)

    return str(Review().kickoff())


def use_tool(client: LLM, text: str, lookup: Callable[[str], str]) -> str:
    writer = agent(client, "writer", tools=[tool(lookup)])
    return str(_flow(lambda: writer.kickoff(text)).kickoff())
