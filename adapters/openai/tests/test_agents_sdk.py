from agents import Agent, OpenAIChatCompletionsModel, Runner, tracing
from harness import evaluate, vllm_reply
from openai import AsyncOpenAI


def test_an_agent_used_as_a_tool_keeps_its_name_and_hands_back(server, tmp_path):
    call = {
        "id": "c",
        "type": "function",
        "function": {"name": "ask", "arguments": '{"input": "?"}'},
    }

    def script(body):
        delegates = body.get("tools") and body["messages"][-1]["role"] != "tool"
        return vllm_reply(body, "ok", [call] if delegates else None)

    server.script = script
    expert = Agent(name="expert", model=OpenAIChatCompletionsModel("m", AsyncOpenAI()))
    lead = Agent(name="lead", tools=[expert.as_tool("ask", "Asks.")])
    provider = tracing.get_trace_provider()
    stored = evaluate(lambda task: len(Runner.run_sync(lead, "go").final_output), server, tmp_path)
    assert [triplet.agent for triplet in stored.triplets] == ["lead", "expert", "lead"]
    spans = {span.name: span for span in stored.spans[0]}
    assert spans["expert"].parent_id == spans["ask"].id
    assert tracing.get_trace_provider() is provider
