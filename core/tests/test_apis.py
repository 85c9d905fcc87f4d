"""The Responses and Messages APIs, through their official clients."""

import asyncio
import json
import sys

import anthropic
import openai
import pytest
from harness import ModelServer, Stored, evaluate, picture, post, say, text_of, vllm_reply
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

import agl

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
FUNCTION = {"name": "weather", "description": "Says.", "parameters": SCHEMA}
CALLS = [
    {"id": f"c{n}", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    for n, arguments in enumerate(('{"city": "Oslo"}', '{"city": "Köln"}'))
]
AFTER_TOOLS = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Where?"},
    {"role": "assistant", "content": "Looking.", "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "c0", "content": "cold"},
    {"role": "tool", "tool_call_id": "c1", "content": "cold"},
]


class Place(BaseModel):
    city: str


def calls_tools_once(body):
    if body["messages"][-1]["role"] == "tool":
        return vllm_reply(body, "Cold.")
    return vllm_reply(body, "Looking.", CALLS)


def run(agent, server, tmp_path, tasks=({},), **settings):
    stored = evaluate(agent, server, tmp_path, tasks, attempts=1, **settings)
    assert stored.result.failed == 0, stored.rollouts[0].error
    return stored


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("history", ["sent", "recalled"])
def test_a_responses_tool_loop_is_the_same_chat_however_it_is_sent(
    server, tmp_path, stream, history
):
    server.script, client = calls_tools_once, openai.OpenAI()

    def create(**fields):
        fields |= {
            "model": "m",
            "instructions": "Be brief.",
            "tools": [{"type": "function", **FUNCTION}],
        }
        if not stream:
            return client.responses.create(**fields)
        with client.responses.stream(**fields) as events:
            deltas = [e.delta for e in events if e.type.endswith(".delta")]
            response = events.get_final_response()
        assert deltas[0] == response.output_text and len(deltas) == len(response.output)
        return response

    def agent(task):
        first = create(input="Where?")
        outputs = [
            {"type": "function_call_output", "call_id": item.call_id, "output": "cold"}
            for item in first.output[1:]
        ]
        if history == "recalled":
            return create(input=outputs, previous_response_id=first.id).output_text == "Cold."
        return create(input=[*say("Where?"), *first.output, *outputs]).output_text == "Cold."

    stored = run(agent, server, tmp_path)
    assert (stored.result.mean_reward, [text_of(t) for t in stored.triplets]) == (
        1,
        ["Looking.", "Cold."],
    )
    assert server.bodies[1]["messages"] == AFTER_TOOLS
    assert server.bodies[1]["tools"] == [{"type": "function", "function": FUNCTION}]


def test_responses_and_their_events_fit_the_clients_own_types(server, tmp_path):
    server.script = calls_tools_once

    def agent(task):
        create = openai.OpenAI().responses.with_raw_response.create
        Response.model_validate_json(create(model="m", input="?").text)
        body = create(model="m", input="?", stream=True).http_response.read().decode()
        lines = [line[6:] for line in body.splitlines() if line.startswith("data: ")]
        events = [TypeAdapter(ResponseStreamEvent).validate_json(line) for line in lines]
        return [event.sequence_number for event in events] == list(range(17))

    assert run(agent, server, tmp_path).result.mean_reward == 1


def test_a_previous_response_belongs_to_its_rollout_and_loses_its_instructions(server, tmp_path):
    client, ids = openai.OpenAI(), []

    def agent(task):
        if ids:
            with pytest.raises(openai.BadRequestError, match="no response of this rollout"):
                client.responses.create(model="m", input="?", previous_response_id=ids[0])
        ids.append(client.responses.create(model="m", input="a", instructions="Old.").id)
        client.responses.create(model="m", input="b", previous_response_id=ids[-1])
        return 1

    run(agent, server, tmp_path, [{}, {}], concurrency=1)
    assert [m["content"] for m in server.bodies[1]["messages"]] == ["a", "re: a", "b"]


@pytest.mark.parametrize("stream", [False, True])
def test_an_anthropic_tool_loop_is_the_same_chat(server, tmp_path, stream):
    server.script, client = calls_tools_once, anthropic.Anthropic()
    tools = [{"name": "weather", "description": "Says.", "input_schema": SCHEMA}]

    def create(messages):
        fields = {"model": "m", "max_tokens": 50, "system": "Be brief.", "tools": tools}
        if not stream:
            return client.messages.create(messages=messages, **fields)
        with client.messages.stream(messages=messages, **fields) as events:
            return events.get_final_message()

    @agl.agent("forecaster")
    def agent(task):
        first = create(say("Where?"))
        assert (first.stop_reason, first.content[2].input) == ("tool_use", {"city": "Köln"})
        results = [
            {"type": "tool_result", "tool_use_id": b.id, "content": "cold"}
            for b in first.content[1:]
        ]
        last = create(
            [*say("Where?"), {"role": "assistant", "content": first.content}, *say(results)]
        )
        return (last.stop_reason, last.content[0].text, last.usage.output_tokens) == (
            "end_turn",
            "Cold.",
            6,
        )

    stored = run(agent, server, tmp_path)
    assert (stored.result.mean_reward, [t.agent for t in stored.triplets]) == (
        1,
        ["forecaster"] * 2,
    )
    assert server.bodies[1]["messages"] == AFTER_TOOLS
    assert server.bodies[1]["tools"] == [{"type": "function", "function": FUNCTION}]


def test_structured_output_forced_tools_and_limits_reach_the_model(server, tmp_path):
    def cut_off(body):
        reply = vllm_reply(body, '{"city": "Oslo"}')
        reply["choices"][0]["finish_reason"] = "length" if body.get("max_tokens") == 3 else "stop"
        return reply

    server.script = cut_off

    def agent(task, llm):
        responses = openai.OpenAI().responses
        messages = anthropic.Anthropic(base_url=llm.base_url, api_key=llm.api_key).messages
        asked = {"model": "m", "messages": say("?")}
        assert responses.parse(model="m", input="?", text_format=Place).output_parsed.city == "Oslo"
        assert (
            messages.parse(**asked, max_tokens=9, output_format=Place).parsed_output.city == "Oslo"
        )
        forced = {
            "tools": [{"type": "function", **FUNCTION}],
            "tool_choice": {"type": "function", "name": "weather"},
        }
        assert (
            responses.create(model="m", input="?", max_output_tokens=3, **forced).status
            == "incomplete"
        )
        forced = {
            "tools": [{"name": "weather", "input_schema": SCHEMA}],
            "tool_choice": {"type": "any"},
        }
        assert (
            messages.create(**asked, max_tokens=3, stop_sequences=["!"], **forced).stop_reason
            == "max_tokens"
        )
        return 1

    run(agent, server, tmp_path)
    for body in server.bodies[:2]:
        assert body["response_format"]["json_schema"]["schema"]["required"] == ["city"]
    assert server.bodies[2]["tool_choice"] == {"type": "function", "function": {"name": "weather"}}
    assert (server.bodies[3]["tool_choice"], server.bodies[3]["stop"]) == ("required", ["!"])


def test_an_image_is_passed_on_and_what_cannot_be_is_refused_by_name(server, tmp_path):
    url = picture()
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    refused = [
        ("/responses", {"input": "?", "tools": [{"type": "file_search"}]}, "tools.0"),
        ("/responses", {"input": [{"type": "item_reference", "id": "x"}]}, "item_reference"),
        ("/responses", {"input": say([{"type": "input_file", "file_id": "f"}])}, "input_file"),
        ("/responses", {"input": "?", "conversation": "c"}, "use previous_response_id"),
        ("/responses", {}, "nothing to answer"),
        ("/messages", {"messages": say([{"type": "document"}])}, "document"),
        (
            "/messages",
            {"messages": [*say("?"), {"role": "assistant", "content": "{"}]},
            "prefilled",
        ),
    ]

    def agent(task, llm):
        for path, body, cause in refused:
            status, reply = post(llm, body, path=path)
            assert status == 400 and cause in reply["error"]["message"], reply
        post(llm, {"input": say([{"type": "input_image", "image_url": url}])}, path="/responses")
        post(llm, {"messages": say([{"type": "image", "source": source}])}, path="/messages")
        stranger = agl.LLM(llm.base_url, "wrong", "m")
        return post(stranger, {}, path="/messages")[1]["error"]["type"] == "authentication_error"

    assert run(agent, server, tmp_path).result.mean_reward == 1
    image = say([{"type": "image_url", "image_url": {"url": url}}])
    assert [body["messages"] for body in server.bodies] == [image, image]


@pytest.mark.parametrize("sdk", [openai.AsyncOpenAI, anthropic.AsyncAnthropic])
def test_one_async_client_serves_rollouts_that_each_run_their_own_loop(server, tmp_path, sdk):
    client = sdk(max_retries=0)
    create = (client.chat.completions if sdk is openai.AsyncOpenAI else client.messages).create

    def agent(task):
        for _ in range(3):
            asyncio.run(create(model="m", max_tokens=9, messages=say(task["text"])))
        return 1

    stored = run(agent, server, tmp_path, [{"text": str(n)} for n in range(20)], timeout=30)
    for each in stored.trajectories:
        assert [text_of(t) for t in each.triplets] == [f"re: {each.rollout.task['text']}"] * 3


def test_an_anthropic_judge_with_its_own_base_url_is_left_alone(server, tmp_path):
    with ModelServer() as other:
        judge = anthropic.Anthropic(base_url=other.url, api_key="the-judges")
        stored = run(
            lambda task: bool(judge.messages.create(model="j", max_tokens=9, messages=say("?"))),
            server,
            tmp_path,
        )
    assert (len(other.bodies), stored.triplets) == (1, [])


def test_a_judge_that_the_policy_answers_for_gets_a_warning(server, tmp_path, capsys):
    def agent(task):
        return len([openai.OpenAI().responses.create(model=name, input="?") for name in ("a", "b")])

    run(agent, server, tmp_path)
    assert capsys.readouterr().err.count("asks for several models") == 1


def test_a_command_on_anthropics_client_needs_no_change(server, tmp_path):
    (tmp_path / "program.py").write_text(
        "import anthropic\n"
        f"fields = dict(model='m', max_tokens=9, messages={json.dumps(say('hi'))})\n"
        "reply = anthropic.Anthropic().messages.create(**fields)\n"
        "print(reply.content[0].text)\n"
    )
    command = f"{sys.executable} {tmp_path / 'program.py'}"
    stored = run(
        None, server, tmp_path, command=command, reward=lambda task, out: out == "re: hi\n"
    )
    assert (stored.result.mean_reward, len(stored.triplets)) == (1, 1)


def test_a_response_cut_by_the_runs_cap_is_delivered_and_marked(tmp_path):
    def agent(task):
        return openai.OpenAI().responses.create(model="m", input="?").status == "completed"

    trainer = agl.Trainer(model="m", engine="scripted", max_tokens=3, run=tmp_path)
    assert trainer.evaluate(agent, [{}]).mean_reward == 1
    assert [triplet.truncated for triplet in Stored(tmp_path).triplets] == [True]
