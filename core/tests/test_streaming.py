"""Replies that arrive token by token."""

import asyncio
import json
import threading
import urllib.request

import anthropic
import openai
import pytest
from harness import Stored, say

import agl
from agl.plugin import Choice, Completion, Delta, EngineError, ScriptedEngine

HEARD = threading.Semaphore(0)


class Halting(ScriptedEngine):
    """It goes on only once the agent has heard how the reply begins."""

    async def stream(self, request, on_delta):
        on_delta(Delta(0, "Let me", "", 5))
        on_delta(Delta(0, " see.", "It will", 5))
        while not HEARD.acquire(blocking=False):
            await asyncio.sleep(0.005)
        if request.messages == say("fail"):
            raise EngineError("out of memory")
        message = {
            "role": "assistant",
            "content": "It will rain.",
            "reasoning_content": "Let me see.",
        }
        return Completion([Choice(message, "stop", [1], [-1.0])], [0] * 5, 5, 1)


@pytest.fixture
def evaluate(tmp_path, monkeypatch):
    monkeypatch.setattr("harness.Halting", Halting, raising=False)

    def run(agent, model="m", engine="harness:Halting"):
        settings = {"run": tmp_path / "run", "adapters": [], "attempts": 1, "timeout": 60}
        agl.Trainer(model=model, engine=engine, **settings).evaluate(agent, [{}])
        (trajectory,) = Stored(tmp_path / "run").trajectories
        return trajectory

    return run


def pieces(api, llm, text="?", max_tokens=50):
    client = openai.OpenAI(max_retries=0)
    if api == "chat":
        for chunk in client.chat.completions.create(
            model="m", messages=say(text), max_tokens=max_tokens, stream=True
        ):
            yield chunk.choices[0].delta.content or ""
    elif api == "responses":
        with client.responses.stream(model="m", input=text, max_output_tokens=max_tokens) as events:
            yield from (each.delta for each in events if each.type == "response.output_text.delta")
    else:
        claude = anthropic.Anthropic(base_url=llm.base_url, api_key=llm.api_key, max_retries=0)
        asked = {"max_tokens": max_tokens, "thinking": {"type": "adaptive"}}
        with claude.messages.stream(model="m", messages=say(text), **asked) as events:
            yield from events.text_stream


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
@pytest.mark.parametrize("text", ["?", "fail"])
def test_words_arrive_before_the_reply_ends_and_a_late_fault_is_an_error(api, text, evaluate):
    heard = []

    def agent(task, llm):
        try:
            for piece in filter(None, pieces(api, llm, text)):
                heard.append(piece)
                if piece == "It will":
                    HEARD.release()
        except (openai.APIError, anthropic.APIError) as error:
            heard.append("out of memory" in str(error))
        return 1

    trajectory = evaluate(agent)
    wanted = (["It will", " rain."], 1) if text == "?" else (["It will", True], 0)
    assert (heard, len(trajectory.triplets)) == wanted


def test_a_stream_that_was_cut_is_not_trained_on(evaluate):
    def agent(task, llm):
        body = json.dumps({"messages": say("?"), "stream": True}).encode()
        request = urllib.request.Request(
            f"{llm.base_url}/chat/completions", body, {"Authorization": f"Bearer {llm.api_key}"}
        )
        with urllib.request.urlopen(request) as response:
            assert response.readline().startswith(b"data:")
        HEARD.release()  # in case the engine has not been cancelled yet
        return 1

    trajectory = evaluate(agent)
    HEARD.acquire(blocking=False)
    assert (trajectory.rollout.reward, trajectory.triplets) == (1, [])


def test_the_torch_engine_streams_the_reply_that_it_records(evaluate, tiny):
    heard = []
    trajectory = evaluate(
        lambda task, llm: heard.extend(filter(None, pieces("chat", llm))) or 1, tiny, "torch"
    )
    assert len(heard) > 5
    assert "".join(heard) == trajectory.conversation()[-1]["content"]
