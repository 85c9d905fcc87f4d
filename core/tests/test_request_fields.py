"""Thinking in each API, and what becomes of every field of a request."""

import asyncio
import json
import re
import time

import anthropic
import openai
import pytest
from anthropic.types.message_create_params import MessageCreateParamsBase
from harness import ROOT, ask, evaluate, post, run_agl, say, vllm_reply
from openai.types.chat.completion_create_params import CompletionCreateParamsBase
from openai.types.responses.response_create_params import ResponseCreateParamsBase

import agl
from agl.plugin import EngineError, ScriptedEngine

FUNCTIONS = [{"name": name, "parameters": {"type": "object"}} for name in ("look", "leap")]
TOOLS = [{"type": "function", "function": each} for each in FUNCTIONS]
CALLS = [
    {"id": f"c{n}", "type": "function", "function": {"name": each["name"], "arguments": "{}"}}
    for n, each in enumerate(FUNCTIONS)
]


def run(agent, server, folder, tasks=({},), **settings):
    stored = evaluate(agent, server, folder, tasks, adapters=[], attempts=1, **settings)
    assert stored.result.succeeded == len(tasks), stored.rollouts[0].error
    return stored


def thinking(body):
    reply = vllm_reply(body, "Yes.")
    reply["choices"][0]["message"] |= {"reasoning": "Let me see."}
    return reply


def claude(llm):
    return anthropic.Anthropic(base_url=llm.base_url, api_key=llm.api_key).messages


@pytest.mark.parametrize("stream", [False, True])
def test_a_thought_is_returned_as_each_api_defines_it_and_taken_back(server, tmp_path, stream):
    server.script = thinking

    def agent(task, llm):
        client, more = openai.OpenAI(), say("Sure?")

        def whole(api, final, **asked):
            if not stream:
                return api.create(model="m", **asked)
            with api.stream(model="m", **asked) as events:
                return getattr(events, final)()

        chat = whole(client.chat.completions, "get_final_completion", messages=say("?"))
        reply = chat.choices[0].message
        assert (reply.content, reply.reasoning_content, reply.reasoning) == (
            "Yes.",
            *["Let me see."] * 2,
        )

        response = whole(
            client.responses, "get_final_response", input="?", reasoning={"effort": "low"}
        )
        assert (response.output[0].content[0].text, response.output_text) == ("Let me see.", "Yes.")
        client.responses.create(model="m", input=[*say("?"), *response.output, *more])

        asked = {"max_tokens": 99, "thinking": {"type": "adaptive"}}
        thought, words = whole(claude(llm), "get_final_message", messages=say("?"), **asked).content
        assert (thought.thinking, words.text) == ("Let me see.", "Yes.")
        history = [*say("?"), {"role": "assistant", "content": [thought, words]}, *more]
        unasked = claude(llm).create(model="m", max_tokens=99, messages=history)
        return [block.type for block in unasked.content] == ["text"]

    assert run(agent, server, tmp_path).result.mean_reward == 1
    reply = {"role": "assistant", "content": "Yes.", "reasoning_content": "Let me see."}
    for body in (server.bodies[2], server.bodies[4]):
        assert body["messages"] == [*say("?"), reply, *say("Sure?")]
    assert server.bodies[1]["reasoning_effort"] == "low"
    assert server.bodies[3]["chat_template_kwargs"] == {"enable_thinking": True}


def test_the_settings_say_how_to_think_unless_the_request_does(server, tmp_path):
    def agent(task, llm):
        ask(llm, "a")
        ask(llm, "b", chat_template_kwargs={"enable_thinking": True})
        return len(ask(llm, "c", reasoning_effort="high"))

    switches = {"chat_template_kwargs.enable_thinking": "false", "chat_template_kwargs.tone": "dry"}
    run(agent, server, tmp_path, reasoning_effort="low", **switches)
    assert [(body["reasoning_effort"], body["chat_template_kwargs"]) for body in server.bodies] == [
        ("low", {"enable_thinking": False, "tone": "dry"}),
        ("low", {"enable_thinking": True, "tone": "dry"}),
        ("high", {"tone": "dry"}),
    ]


def test_one_call_at_a_time_and_allowed_tools_hold_in_each_api(server, tmp_path):
    server.script = lambda body: vllm_reply(body, "", CALLS)

    def agent(task, llm):
        client, one = openai.OpenAI(), {"model": "m", "parallel_tool_calls": False}
        allowed = {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "required", "tools": TOOLS[1:]},
        }
        chat = client.chat.completions.create(
            messages=say("?"), tools=TOOLS, tool_choice=allowed, **one
        )
        flat = [{"type": "function", **each} for each in FUNCTIONS]
        allowed = {
            "type": "allowed_tools",
            "mode": "required",
            "tools": [{"type": "function", "name": "leap"}],
        }
        response = client.responses.create(input="?", tools=flat, tool_choice=allowed, **one)
        message = claude(llm).create(
            model="m",
            max_tokens=9,
            messages=say("?"),
            tools=[{"name": "look", "input_schema": {}}],
            tool_choice={"type": "auto", "disable_parallel_tool_use": True},
        )
        return len(chat.choices[0].message.tool_calls + response.output + message.content)

    assert run(agent, server, tmp_path).result.mean_reward == 3
    assert [(b["tools"], b["tool_choice"]) for b in server.bodies[:2]] == [
        (TOOLS[1:], "required")
    ] * 2


def test_a_local_model_gives_logprobs_counts_and_text(tiny, tmp_path, capsys):
    seen = []

    def agent(task, llm):
        client = openai.OpenAI()
        asked = {"model": "m", "messages": say("Hi \x1b[2J"), "max_tokens": 3}
        chat = client.chat.completions.create(**asked, logprobs=True, user="u", top_logprobs=2)
        seen.extend(entry.logprob for entry in chat.choices[0].logprobs.content)
        response = client.responses.create(
            model="m", input="?", max_output_tokens=2, include=["message.output_text.logprobs"]
        )
        assert len(response.output[0].content[0].logprobs) == 2
        counted = claude(llm).count_tokens(model="m", messages=asked["messages"]).input_tokens
        assert claude(llm).count_tokens(model="m", messages=say("x" * 5000)).input_tokens > 5000
        return counted == chat.usage.prompt_tokens

    trainer = agl.Trainer(model=tiny, run=tmp_path / "run", adapters=[], attempts=1)
    assert trainer.evaluate(agent, [{}, {}]).mean_reward == 1
    warnings = [line for line in capsys.readouterr().err.splitlines() if "have no effect" in line]
    assert len(warnings) == 1 and "user" in warnings[0] and "top_logprobs" in warnings[0]
    rows = [json.loads(row) for row in run_agl("triplets", tmp_path / "run").stdout.splitlines()]
    assert len(rows) == 4 and seen[:3] in (rows[0]["logprobs"], rows[2]["logprobs"])
    text = run_agl("triplets", tmp_path / "run", "--text").stdout
    assert text.count("<|im_start|>user\nHi \\x1b[2J<|im_end|>") == 2


def test_fields_that_reach_no_model_are_named_once(server, tmp_path, capsys):
    failed = {"type": "tool_result", "tool_use_id": "1", "content": "No.", "is_error": True}
    tool = {"type": "function", "name": "look", "strict": True}

    def agent(task, llm):
        body = {"messages": say([failed]), "thinking": {"type": "enabled", "budget_tokens": 2000}}
        assert post(llm, body, path="/messages")[0] == 200
        body = {"input": "?", "tools": [tool], "truncation": "auto", "text": {"verbosity": "low"}}
        assert post(llm, body, path="/responses")[0] == 200
        ask(llm, "?", top_k=5, temperature=0.7)
        status, reply = post(llm, {"messages": say("?"), "mcp_servers": [{}]}, path="/messages")
        assert status == 400 and "mcp_servers" in reply["error"]["message"]
        return claude(llm).count_tokens(model="m", messages=say("?")).input_tokens

    stored = run(agent, server, tmp_path, [{}, {}])
    assert stored.result.mean_reward == len(json.dumps(say("?"))) and stored.result.mean_turns == 3
    said = capsys.readouterr().err
    for name in (
        "content.is_error",
        "thinking.budget_tokens",
        "tools.strict",
        "truncation",
        "text.verbosity",
        "top_k",
    ):
        assert said.count(name) == 1, said


@pytest.mark.parametrize(
    "spec", [CompletionCreateParamsBase, ResponseCreateParamsBase, MessageCreateParamsBase]
)
def test_the_manual_says_what_becomes_of_each_field_that_changes_a_reply(spec):
    documented = set(re.findall(r"`(\w+)", (ROOT / "docs/apis.md").read_text()))
    # A client's next release may add one. It is then set aside, as the page's last row says.
    assert len(spec.__annotations__.keys() - documented) <= 3


def test_a_run_says_when_calls_do_not_parse_and_quotes_one(server, tmp_path, capsys):
    broken = "<tool_call>look()</tool_call>"
    server.script = lambda body: (
        vllm_reply(body, "", CALLS) if body["messages"] == say("0") else vllm_reply(body, broken)
    )
    tasks = [{"n": n} for n in range(4)]
    stored = run(
        lambda task, llm: len(ask(llm, str(task["n"]), tools=TOOLS)), server, tmp_path, tasks
    )
    said = capsys.readouterr().err
    assert "3 of the 4 replies that tried a tool call did not parse" in said and broken in said
    assert stored.result.valid_tool_calls == 2 / 5
    text = run_agl("triplets", tmp_path / "run", "--text").stdout
    assert text.count(f"assistant: {broken}") == 3 and "look({})" in text


def test_half_an_emoji_is_answered_and_a_wide_body_is_refused(server, tmp_path):
    server.script = lambda body: vllm_reply({"messages": say(body["messages"][0]["content"][:30])})

    def agent(task, llm):
        status, reply = post(llm, b"[" + b"[]," * 300_000 + b"[]]")
        assert (status, reply["error"]["code"]) == (413, "body_too_large")
        assert ask(llm, ",[{" * 300_000).startswith("re: ,[{")  # in a string they are only text
        return ask(llm, "cut \ud83d, whole 😀") == "re: cut \ufffd, whole 😀"

    assert run(agent, server, tmp_path).result.mean_reward == 1


def test_an_endpoint_adapts_to_a_reasoning_model(server, tmp_path, capsys):
    def reasoning_model(body):
        if "logprobs" in body:
            return 403, {
                "error": {"message": "You are not allowed to request logprobs from this model"}
            }
        for name in ("max_tokens", "temperature", "top_p", "return_token_ids"):
            if name in body:
                return 400, {
                    "error": {"message": f"Unsupported parameter: '{name}'", "param": name}
                }
        return vllm_reply(body)

    server.script = reasoning_model
    run(lambda task, llm: len(ask(llm, "a") + ask(llm, "b")), server, tmp_path, max_tokens=7)
    assert len(server.bodies) == 7 and server.bodies[-1]["max_completion_tokens"] == 7
    assert "no effect on this model: temperature, top_p" in capsys.readouterr().err


def test_an_error_that_echoes_the_request_turns_nothing_off(server, tmp_path):
    def picky(body):
        echo = (400, {"error": {"message": f"Bad input: {json.dumps(body)} {body}"}})
        return echo if body["messages"] == say("bad") else vllm_reply(body)

    server.script = picky

    def agent(task, llm):
        assert post(llm, {"messages": say("bad")})[0] == 400
        return len(ask(llm, "good", max_completion_tokens=9))

    run(agent, server, tmp_path, max_tokens=7)
    assert [body["return_token_ids"] for body in server.bodies] == [True, True]
    assert (server.bodies[1]["max_completion_tokens"], "max_tokens" in server.bodies[1]) == (
        7,
        False,
    )


def test_an_endpoint_waits_as_long_as_it_is_asked(server, tmp_path):
    times = []

    def limited(body):
        times.append(time.monotonic())
        return (429, {}, {"Retry-After": "1.2"}) if len(times) == 1 else vllm_reply(body)

    server.script = limited
    run(lambda task, llm: len(ask(llm, "a")), server, tmp_path, endpoint_retries=1)
    assert times[1] - times[0] >= 1.2


class FailsOneBatch(ScriptedEngine):
    async def start(self):
        self.calls, self.batch = 0, asyncio.Barrier(8)

    async def complete(self, request):
        self.calls += 1
        if self.calls <= 8:
            await self.batch.wait()
            raise EngineError("out of memory")
        return await super().complete(request)


def test_one_fault_that_hits_a_batch_of_calls_does_not_stop_the_run(monkeypatch):
    monkeypatch.setattr("harness.FailsOneBatch", FailsOneBatch, raising=False)
    trainer = agl.Trainer(model="m", engine="harness:FailsOneBatch", adapters=[])
    result = trainer.evaluate(lambda task, llm: len(ask(llm, "a")), [{}] * 8)
    assert (result.succeeded, result.error) == (8, None)
