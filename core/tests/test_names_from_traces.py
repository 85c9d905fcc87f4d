"""Calls take the name of the GenAI or OpenInference agent span around them."""

import openai
from harness import ask, evaluate, post, say
from opentelemetry.sdk.trace import TracerProvider

import agl


def test_the_innermost_traced_agent_names_a_call_unless_the_user_named_it(server, tmp_path):
    span = TracerProvider().get_tracer("a framework").start_as_current_span
    critic = {"openinference.span.kind": "AGENT"}

    def team():
        create = openai.OpenAI().chat.completions.create
        with span("invoke_agent writer"), span("step"):
            with span("execute_tool ask"), span("critic.run", attributes=critic):
                create(model="m", messages=say("?"))
            create(model="m", messages=say("?"))

    def agent(task):
        team()
        with agl.agent("mine"):
            team()
        return 1

    stored = evaluate(agent, server, tmp_path, adapters=["opentelemetry"])
    assert [call.agent for call in stored.triplets] == ["critic", "writer", "mine", "mine"]


def test_over_otlp_an_agent_inside_anothers_tool_names_its_call(server, tmp_path):
    names = ("invoke_agent boss", "execute_tool ask", "invoke_agent helper")
    spans = [
        {"spanId": f"{n + 1:016x}", "parentSpanId": n and f"{n:016x}", "name": name}
        | {"endTimeUnixNano": 2**62}
        for n, name in enumerate(names)
    ]

    def agent(task, llm):
        ask(llm, "?")
        return post(llm, {"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}, path="/traces")[0]

    assert [call.agent for call in evaluate(agent, server, tmp_path).triplets] == ["helper"]
