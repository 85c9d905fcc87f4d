"""A LangGraph agent that writes a query, runs it, checks it and rewrites it.

Only `solve`, at the end, knows of AGL.
"""

import os
import re
from typing import Any, TypedDict

from langchain_core.messages import AIMessage, AnyMessage, HumanMessage, SystemMessage
from langchain_openai import ChatOpenAI
from langgraph.graph import END, START, StateGraph
from sql_database import QueryError, Rows, execute, same_result, schema

import agl

MAX_TURNS = int(os.environ.get("SQL_MAX_TURNS", "2"))
QUESTION = "Tables:\n{}\nQuestion: {}"
# Without examples a small model chats, and seldom reaches a query to be rewarded for.
OPENING: list[AnyMessage] = [
    SystemMessage("Reply with one SQLite query."),
    HumanMessage(
        QUESTION.format(
            "books(title, year, pages)\nauthors(name, country)", "Which authors are from Peru?"
        )
    ),
    AIMessage("SELECT name FROM authors WHERE country = 'Peru'"),
    HumanMessage(QUESTION.format("films(title, year, length)", "How many films are there?")),
    AIMessage("SELECT COUNT(*) FROM films"),
    HumanMessage(
        QUESTION.format("songs(title, year, plays)", "What is the latest year of any song?")
    ),
    AIMessage("SELECT MAX(year) FROM songs"),
]

model = ChatOpenAI(model="gpt-4.1-mini", max_completion_tokens=128)


class State(TypedDict):
    database: str
    messages: list[AnyMessage]
    turns: int
    rows: Rows | None
    problem: str | None


def extract_query(reply: str) -> str | None:
    """The first statement, with or without words and a code fence around it."""
    statement = r"(?:'[^']*'|[^;`\n]|\n(?!\n))+"
    starts = (r"^\s*WITH\s+(?:RECURSIVE\s+)?\w+\s*(?:AS\s*)?\(", r"\bSELECT\b", r"(?i:\bselect\b)")
    matches = (re.search(start + statement, reply, re.MULTILINE) for start in starts)
    return next((match.group().strip() for match in matches if match), None)


def write(state: State) -> dict[str, Any]:
    messages = state["messages"]
    return {"messages": [*messages, model.invoke(messages)], "turns": state["turns"] + 1}


def run(state: State) -> dict[str, Any]:
    if not (query := extract_query(state["messages"][-1].text)):
        return {"rows": None, "problem": "there is no SELECT statement"}
    try:
        return {"rows": execute(state["database"], query), "problem": None}
    except QueryError as error:
        return {"rows": None, "problem": str(error)}


def check(state: State) -> dict[str, Any]:
    return {"problem": "it finds no rows"} if state["rows"] == [] else {}


def rewrite(state: State) -> dict[str, Any]:
    complaint = HumanMessage(f"That failed: {state['problem']}. Write the query again.")
    return write({**state, "messages": [*state["messages"], complaint]})


def after_check(state: State) -> str:
    return "rewrite" if state["problem"] and state["turns"] < MAX_TURNS else END


builder = StateGraph(State).add_sequence([write, run, check]).add_node(rewrite)
builder.add_edge(START, "write").add_edge("rewrite", "run")
graph = builder.add_conditional_edges("check", after_check).compile()


def opening(database: str, question: str) -> list[AnyMessage]:
    return [*OPENING, HumanMessage(QUESTION.format(schema(database), question))]


@agl.rollout
def solve(task: dict[str, Any]) -> float:
    database = task["database"]
    messages = opening(database, task["question"])
    start = State(database=database, messages=messages, turns=0, rows=None, problem=None)
    rows = graph.invoke(start)["rows"]
    gold = execute(database, task["query"])
    return float(rows is not None and same_result(rows, gold, task["query"]))
