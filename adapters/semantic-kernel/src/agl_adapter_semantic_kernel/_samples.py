"""Sample agents for agl-conformance."""

import asyncio
from collections.abc import Callable

from semantic_kernel import Kernel
from semantic_kernel.agents import ChatCompletionAgent, SequentialOrchestration
from semantic_kernel.agents.runtime import InProcessRuntime
from semantic_kernel.connectors.ai.open_ai import OpenAIChatCompletion as Client
from semantic_kernel.functions import kernel_function

title = "Semantic Kernel"
library = "semantic-kernel"


def connect() -> Client:
    return Client(ai_model_id="gpt-4.1-mini")


def _agent(client: Client, name: str, kernel: Kernel | None = None) -> ChatCompletionAgent:
    return ChatCompletionAgent(service=client, name=name, description=name, kernel=kernel)


async def answer_async(client: Client, text: str) -> str:
    return str(await _agent(client, "writer").get_response(text))


def answer(client: Client, text: str) -> str:
    return asyncio.run(answer_async(client, text))


async def stream(client: Client, text: str) -> str:
    return "".join([str(chunk) async for chunk in _agent(client, "writer").invoke_stream(text)])


async def team(client: Client, text: str) -> str:
    runtime = InProcessRuntime()
    runtime.start()
    chain = SequentialOrchestration([_agent(client, "writer"), _agent(client, "critic")])
    result = await (await chain.invoke(text, runtime)).get()
    await runtime.stop_when_idle()
    return str(result)


async def use_tool(client: Client, text: str, lookup: Callable[[str], str]) -> str:
    @kernel_function(name="lookup")
    def look_up(key: str) -> str:
        return lookup(key)

    kernel = Kernel()
    kernel.add_function("facts", look_up)
    return str(await _agent(client, "writer", kernel).get_response(text))
