import asyncio
import operator
from typing import Annotated, TypedDict

import pytest
from harness import ModelServer, Stored, evaluate, text_of, vllm_reply
from langchain.agents import create_agent
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

import agl

model = ChatOpenAI(model="gpt-4.1-mini")


class State(TypedDict):
    text: str
    replies: Annotated[list, operator.add]


def speaker(name, style):
    def node(state):
        prompt = f"{name} {state['text']}"
        chunks = model.stream(prompt) if style == "stream" else [model.invoke(prompt)]
        return {"replies": ["".join(chunk.text for chunk in chunks)]}

    async def async_node(state):
        return {"replies": [(await model.ainvoke(f"{name} {state['text']}")).text]}

    return async_node if style == "async" else node


def fan_out(style):
    builder = StateGraph(State)
    for name in ("plan", "left", "right"):
        builder.add_node(name, speaker(name, style))
    return (
        builder.add_edge(START, "plan").add_edge("plan", "left").add_edge("plan", "right").compile()
    )


@pytest.mark.parametrize("style", ["sync", "stream", "async"])
def test_an_unchanged_graph_is_traced_by_node_with_no_cross_talk(server, tmp_path, style):
    graph = fan_out(style)

    async def solve_async(task):
        return len((await graph.ainvoke(task))["replies"])

    solve = solve_async if style == "async" else lambda task: len(graph.invoke(task)["replies"])
    stored = evaluate(solve, server, tmp_path, [{"text": str(n)} for n in range(50)])
    assert (stored.result.succeeded, stored.result.mean_reward) == (50, 3)
    for trajectory, spans in zip(stored.trajectories, stored.spans, strict=True):
        text = trajectory.rollout.task["text"]
        calls = sorted((triplet.agent, text_of(triplet)) for triplet in trajectory.triplets)
        assert calls == [(name, f"re: {name} {text}") for name in ("left", "plan", "right")]
        nodes = {span.id: span.name for span in spans if span.kind == "agent"}
        assert all(nodes[span.parent_id] == span.agent for span in spans if span.kind == "model")
        assert len(nodes) == 3


def test_parallel_tools_are_spans_under_their_node(server, tmp_path):
    @tool
    async def double(n: int) -> int:
        """Doubles."""
        await asyncio.sleep(0.01)
        agl.emit_message(f"doubling {n}")
        return 2 * n

    calls = [
        {
            "id": f"c{n}",
            "type": "function",
            "function": {"name": "double", "arguments": f'{{"n": {n}}}'},
        }
        for n in (1, 2)
    ]
    server.script = lambda body: vllm_reply(
        body, "ok", calls if len(body["messages"]) == 1 else None
    )

    def think(state):
        return {"messages": [model.bind_tools([double]).invoke(state["messages"])]}

    builder = StateGraph(MessagesState).add_node(think).add_node("tools", ToolNode([double]))
    builder.add_edge(START, "think").add_edge("tools", "think")
    graph = builder.add_conditional_edges("think", tools_condition).compile()

    async def solve(task):
        return len((await graph.ainvoke({"messages": ["go"]}))["messages"])

    stored = evaluate(solve, server, tmp_path, [{}] * 5)
    assert [triplet.agent for triplet in stored.triplets] == ["think"] * 10
    for spans in stored.spans:
        by_id = {span.id: span for span in spans}
        tools = {s.attributes["message"]: by_id[s.parent_id] for s in spans if s.kind == "message"}
        outputs = {message: span.attributes["output"] for message, span in tools.items()}
        assert outputs == {"doubling 1": "2", "doubling 2": "4"}
        assert {by_id[span.parent_id].name for span in tools.values()} == {"tools"}


def test_a_node_may_rename_its_calls_reward_them_and_fail(server, tmp_path):
    def draft(state):
        model.invoke("a")
        with agl.agent("critic"):
            model.invoke("b")
        agl.emit_reward(0.5)
        raise ValueError("bad node")

    graph = StateGraph(State).add_node(draft).add_edge(START, "draft").compile()
    stored = evaluate(graph.invoke, server, tmp_path, [{"text": ""}], attempts=1)
    assert [(t.agent, t.step_reward) for t in stored.triplets] == [("draft", 0.5), ("critic", 0)]
    assert [span.error for span in stored.spans[0] if span.name == "draft"] == [
        "ValueError: bad node"
    ]


def test_a_model_with_its_own_base_url_is_left_alone(server, tmp_path):
    with ModelServer() as other:
        judge = ChatOpenAI(model="judge", base_url=other.url)
        stored = evaluate(
            lambda task: len(judge.invoke(model.invoke("a").text).text), server, tmp_path
        )
    assert [text_of(triplet) for triplet in stored.triplets] == ["re: a"]
    assert [body["messages"][0]["content"] for body in other.bodies] == ["re: a"]


def test_one_node_of_a_graph_is_trained(tiny, tmp_path):
    graph = fan_out("sync")
    settings = {"steps": 1, "group_size": 4, "max_tokens": 3, "precision": "float32"}
    trainer = agl.Trainer(model=tiny, run=tmp_path, agent_match="left", **settings)
    trainer.fit(lambda task: sum("".join(graph.invoke(task)["replies"]).encode()), [{"text": "x"}])
    stored = Stored(tmp_path)
    assert (stored.metrics[1]["trained"], stored.metrics[1]["grad_norm"] > 0) == (4, True)
    left = [triplet for triplet in stored.triplets if triplet.agent == "left"]
    assert stored.metrics[1]["tokens_computed"] <= len(left[0].prompt_ids) + 4 * 2


def test_subgraphs_and_named_agents_keep_their_calls_apart(server, tmp_path):
    def speak(state):
        return {"messages": [model.invoke(state["messages"])]}

    inner = StateGraph(MessagesState).add_node(speak).add_edge(START, "speak").compile(name="inner")
    outer = StateGraph(MessagesState).add_sequence(
        [
            ("first", inner),
            ("second", lambda state: inner.invoke(state)),
            ("third", create_agent(model, name="expert")),
            ("fourth", create_agent(model)),
        ]
    )
    graph = outer.add_edge(START, "first").compile()
    stored = evaluate(lambda task: bool(graph.invoke({"messages": ["go"]})), server, tmp_path)
    names = [triplet.agent for triplet in stored.triplets]
    assert names == ["first/speak", "second/speak", "expert", "fourth/model"]


def test_a_chain_that_nobody_named_is_no_agent(server, tmp_path):
    chain = ChatPromptTemplate([("user", "{q}")]) | model | StrOutputParser()
    stored = evaluate(lambda task: len(chain.invoke(task)), server, tmp_path, [{"q": "?"}])
    assert [triplet.agent for triplet in stored.triplets] == [None]
    assert {span.kind for span in stored.spans[0]} == {"model", "rollout"}
