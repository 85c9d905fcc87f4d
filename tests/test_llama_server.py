"""`--endpoint` on a real server: llama.cpp's, with the template that AGL would export."""

import json

import openai
import pytest
import services
from gguf_files import write_gguf
from harness import SMOL, Stored, say

import agl
from agl.plugin import ChatRequest
from agl_renderer import Chat

CITY = {"type": "string"}
PARAMETERS = {"type": "object", "properties": {"city": CITY}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "The weather in a city.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": WEATHER}]


def question(city):
    return say(f"Call the weather function for {city}.")


def example(city):
    function = {"name": "weather", "arguments": json.dumps({"city": city})}
    call = {"id": city, "type": "function", "function": function}
    return [*question(city), {"role": "assistant", "tool_calls": [call]}]


@pytest.fixture
def llama(program, tmp_path):
    program("llama-server")
    chat = Chat(SMOL)
    with services.llama_server(write_gguf(SMOL, chat.tokenizer, tmp_path / "model.gguf")) as server:
        yield server, chat


def test_a_tool_calling_agent_runs_through_it(llama, tmp_path):
    server, chat = llama

    def agent(task):
        create = openai.OpenAI().chat.completions.create
        with pytest.raises(openai.BadRequestError) as refused:
            create(model="m", messages=say("rain " * 2000))
        assert refused.value.code == "context_length_exceeded"
        asked = {"model": "m", "tools": TOOLS, "max_tokens": 60}
        # So small a model calls a tool only when it is shown how.
        messages = [*example("Lima"), *example("Rome"), *example("Pune"), *question("Oslo")]
        reply = create(messages=messages, parallel_tool_calls=False, **asked)
        (call,) = reply.choices[0].message.tool_calls
        result = {"role": "tool", "tool_call_id": call.id, "content": "Snow."}
        last = create(
            messages=[*messages, reply.choices[0].message, result], logprobs=True, **asked
        )
        assert last.choices[0].logprobs.content[0].logprob <= 0
        return json.loads(call.function.arguments) == {"city": "Oslo"}

    trainer = agl.Trainer(
        model="m", endpoint=server.url, run=tmp_path / "run", attempts=1, adapters=[]
    )
    result = trainer.evaluate(agent, [{}])
    assert (result.mean_reward, result.valid_tool_calls) == (1, 1)
    (trajectory,) = Stored(tmp_path / "run").trajectories
    assert "no `token_ids`" in trajectory.token_errors[0]
    for call in (each.attributes for each in trajectory.calls):  # it renders as AGL does
        ours = chat.renderer.render(ChatRequest(call["messages"], call["tools"]))
        assert call["prompt_tokens"] == len(ours.ids)
