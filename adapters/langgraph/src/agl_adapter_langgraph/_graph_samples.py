"""Sample graphs for agl-conformance."""

import os
from collections.abc import Callable
from typing import Any

from langchain_core.runnables import Runnable, RunnableLambda
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

os.environ["LANGSMITH_TRACING"] = "false"

title = "LangGraph"
library = "langgraph"


def connect() -> ChatOpenAI:
    return ChatOpenAI(model="gpt-4.1-mini")


def _node(model: Runnable[Any, Any]) -> Runnable[MessagesState, Any]:
    async def speak_async(state: MessagesState) -> dict[str, Any]:
        return {"messages": [await model.ainvoke(state["messages"])]}

    return RunnableLambda(
        lambda state: {"messages": [model.invoke(state["messages"])]}, speak_async
    )


def _writer(model: Runnable[Any, Any]) -> Any:
    return StateGraph(MessagesState).add_node("writer", _node(model)).add_edge(START, "writer")


def answer(model: ChatOpenAI, text: str) -> str:
    return _writer(model).compile().invoke({"messages": [text]})["messages"][-1].text


async def answer_async(model: ChatOpenAI, text: str) -> str:
    return (await _writer(model).compile().ainvoke({"messages": [text]}))["messages"][-1].text


def stream(model: ChatOpenAI, text: str) -> str:
    chunks = _writer(model).compile().stream({"messages": [text]}, stream_mode="messages")
    return "".join(chunk.text for chunk, _ in chunks)


def team(model: ChatOpenAI, text: str) -> str:
    graph = _writer(model).add_node("critic", _node(model)).add_edge("writer", "critic")
    return graph.compile().invoke({"messages": [text]})["messages"][-1].text


def use_tool(model: ChatOpenAI, text: str, lookup: Callable[[str], str]) -> str:
    graph = _writer(model.bind_tools([lookup])).add_node("tools", ToolNode([lookup]))
    graph.add_conditional_edges("writer", tools_condition).add_edge("tools", "writer")
    return graph.compile().invoke({"messages": [text]})["messages"][-1].text
