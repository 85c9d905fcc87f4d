"""The real LiteLLM, in front of a server that the test runs."""

import email.utils
import time

import openai
import pytest
from harness import ask, picture, post, say, showing, vllm_reply

import agl
from agl.plugin import TransientError


def run(server, agent=None, tasks=1, model="openai/gpt-4o-mini", **settings):
    trainer = agl.Trainer(
        engine="litellm", model=model, endpoint=server.url, adapters=[], **settings
    )
    return trainer.evaluate(agent or (lambda task, llm: len(ask(llm, "Hi"))), [{}] * tasks)


def priced(body):
    return vllm_reply(body) | {"usage": {"prompt_tokens": 1000, "completion_tokens": 500}}


def test_tokens_and_cost_are_counted_and_the_budget_stops_the_calls(server):
    server.script = priced
    result = run(server, tasks=2)
    assert (result.prompt_tokens, result.completion_tokens) == (1000, 500)
    assert result.cost == pytest.approx(2 * (1000 * 0.15 + 500 * 0.6) / 1e6)
    server.bodies.clear()
    assert "budget of 0.001" in run(server, tasks=20, budget=0.001, concurrency=1).error
    assert len(server.bodies) == 3


def test_a_budget_needs_a_price(server):
    with pytest.raises(agl.UsageError, match="no price"):
        run(server, model="my-own-model", budget=1)


def test_a_rate_limit_makes_every_call_wait_as_long_as_it_asks(server):
    times = []

    def limited(body):
        times.append(time.monotonic())
        refusal = (429, {"error": {"message": "Slow down"}}, {"Retry-After": "1.5"})
        return refusal if len(times) == 1 else priced(body)

    server.script = limited
    assert run(server, tasks=3, max_requests=1).succeeded == 3
    assert len(times) == 4 and times[1] - times[0] >= 1.5


def test_retry_after_may_be_a_date_or_nonsense():
    def retry_after(headers):
        return TransientError("", headers).wait

    date = email.utils.formatdate(time.time() + 60, usegmt=True)
    assert retry_after({"Retry-After": date}) == pytest.approx(60, abs=2)
    assert retry_after({"retry-after-ms": "250", "retry-after": "9"}) == 0.25
    assert retry_after({"Retry-After": "soon"}) is retry_after({"Retry-After": "nan"}) is None


def test_a_wrong_key_is_not_retried_and_not_shown(server, monkeypatch):
    monkeypatch.setenv("AGL_ENDPOINT_KEY", "sk-very-private")
    server.script = lambda body: (401, {"error": {"message": "sk-very-private is wrong"}})
    with pytest.raises(agl.UsageError, match="answered 401") as raised:
        run(server)
    assert len(server.bodies) == 1 and "sk-very-private" not in str(raised.value)


def test_an_agent_cannot_set_litellms_own_options(server):
    def agent(task, llm):
        _, reply = post(llm, {"messages": say("Hi"), "mock_response": "forged", "user": "u1"})
        return reply["choices"][0]["message"]["content"] == "re: Hi"

    assert run(server, agent).mean_reward == 1
    assert server.bodies[0]["user"] == "u1" and server.keys == ["Bearer none"]


def test_an_image_reaches_the_provider(server):
    assert run(server, lambda task, llm: len(ask(llm, showing(picture())))).succeeded == 1
    assert server.bodies[0]["messages"] == say(showing(picture()))


def test_in_the_agents_process_its_own_calls_are_not_routed(server, monkeypatch):
    def agent(task):
        return bool(openai.OpenAI().chat.completions.create(model="m", messages=say("hi")))

    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    trainer = agl.Trainer(model="openai/m", engine="litellm", adapters=[])
    assert trainer.evaluate(agent, [{}]).mean_reward == 1
    assert [body["messages"] for body in server.bodies] == [say("hi")]
