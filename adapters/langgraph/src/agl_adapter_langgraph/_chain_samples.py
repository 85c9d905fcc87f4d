"""Sample chains and agents in plain LangChain, for agl-conformance."""

from collections.abc import Callable

from langchain.agents import create_agent
from langchain_core.messages import HumanMessage
from langchain_core.output_parsers import StrOutputParser
from langchain_core.runnables import Runnable
from langchain_openai import ChatOpenAI

from agl_adapter_langgraph._graph_samples import connect as connect

title = "LangChain"
library = "langchain"


def _chain(model: ChatOpenAI, name: str) -> Runnable[str, str]:
    return (model | StrOutputParser()).with_config(run_name=name)


def answer(model: ChatOpenAI, text: str) -> str:
    return _chain(model, "writer").invoke(text)


async def answer_async(model: ChatOpenAI, text: str) -> str:
    return await _chain(model, "writer").ainvoke(text)


def stream(model: ChatOpenAI, text: str) -> str:
    return "".join(_chain(model, "writer").stream(text))


def team(model: ChatOpenAI, text: str) -> str:
    return (_chain(model, "writer") | _chain(model, "critic")).invoke(text)


def use_tool(model: ChatOpenAI, text: str, lookup: Callable[[str], str]) -> str:
    agent = create_agent(model, [lookup], name="writer")
    return agent.invoke({"messages": [HumanMessage(text)]})["messages"][-1].text
