"""A LangGraph agent with search as a tool. It earns 1 for a short, right answer."""

import re

import library
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

import agl


@tool
def search(query: str) -> str:
    """Finds pages about islands."""
    return library.search(query)


model = ChatOpenAI(model="gpt-4.1-mini", max_completion_tokens=96).bind_tools([search])


def answer(state: MessagesState) -> MessagesState:
    return {"messages": [model.invoke(state["messages"])]}


builder = StateGraph(MessagesState).add_node(answer).add_node("tools", ToolNode([search]))
builder.add_edge(START, "answer").add_edge("tools", "answer")
graph = builder.add_conditional_edges("answer", tools_condition).compile()


@agl.rollout
def solve(task: dict[str, str]) -> float:
    messages = [("system", "Search, then answer in a few words."), ("user", task["question"])]
    reply = graph.invoke({"messages": messages})["messages"][-1].text  # type: ignore[arg-type]
    words = re.findall(r"\w+", reply.lower())
    return float(task["answer"] in words[-2:] and len(words) <= 12)
