"""What coding harnesses send besides plain chats, and the completions API."""

import anthropic
import openai
import pytest
from harness import Stored, evaluate, post, say, text_of, vllm_reply

import agl


def call(name, arguments, id="c"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def run(agent, server, tmp_path):
    stored = evaluate(agent, server, tmp_path, attempts=1)
    assert stored.result.failed == 0, stored.rollouts[0].error
    return stored


@pytest.mark.parametrize("history", ["sent", "referred to"])
def test_namespaced_and_custom_calls_come_back_as_they_were_sampled(server, tmp_path, history):
    calls = [call("room__look", '{"at": 1}', "a"), call("patch", '{"input": "+ö"}', "b")]
    server.script = lambda body: vllm_reply(body, "Looking.", calls)
    room = {"type": "namespace", "name": "room", "tools": [{"type": "function", "name": "look"}]}
    more = {"type": "additional_tools", "tools": [{"type": "custom", "name": "patch"}]}
    fields = {"model": "m", "tools": [room, {"type": "web_search"}]}

    def agent(task):
        client, start = openai.OpenAI(), [more, *say("Go.")]
        with client.responses.stream(input=start, **fields) as events:
            items = events.get_final_response().output
        assert (items[1].namespace, items[1].name, items[2].input) == ("room", "look", "+ö")
        if history == "referred to":
            items = [{"type": "item_reference", "id": item.id} for item in items]
        result = {"type": "custom_tool_call_output", "call_id": "b", "output": "ok"}
        return bool(client.responses.create(input=[*start, *items, result], **fields))

    run(agent, server, tmp_path)
    assert [t["function"]["name"] for t in server.bodies[1]["tools"]] == ["room__look", "patch"]
    assert server.bodies[1]["messages"][1:] == [
        {"role": "assistant", "content": "Looking.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "b", "content": "ok"},
    ]


def test_claudes_own_max_tokens_does_not_displace_the_usual_cap(server, tmp_path):
    def agent(task, llm):
        for cap in (31_999, 32_000):
            post(llm, {"messages": say("?"), "max_tokens": cap}, path="/messages")
        return 1

    run(agent, server, tmp_path)
    assert [body.get("max_tokens") for body in server.bodies] == [31_999, None]


def test_a_completion_continues_the_text_with_no_chat_template(tiny, tmp_path):
    from transformers import AutoTokenizer

    texts, fields = [], {"model": "m", "prompt": "Once upon", "max_tokens": 6}

    def agent(task, llm):
        client = openai.OpenAI()
        (choice,) = client.completions.create(logprobs=0, **fields).choices
        texts.append(choice.text)
        texts.append(
            "".join(c.choices[0].text for c in client.completions.create(stream=True, **fields))
        )
        client.completions.create(stop=choice.text[-1], **fields)
        assert len(choice.logprobs.token_logprobs) == 6
        return post(llm, {"prompt": ["a", "b"]}, path="/completions")[0] == 400

    assert agl.Trainer(model=tiny, run=tmp_path).evaluate(agent, [{}]).mean_reward == 1
    tokenizer, (*whole, stopped) = AutoTokenizer.from_pretrained(tiny), Stored(tmp_path).triplets
    assert [each.prompt_ids for each in whole] == [tokenizer.encode("Once upon")] * 2
    assert [tokenizer.decode(each.response_ids) for each in whole] == texts
    assert not stopped.truncated


def test_a_completion_goes_to_an_endpoints_own_route(server, tmp_path):
    sampled = {"text": " a", "token_ids": [32, 97, 0], "prompt_token_ids": [7]}
    sampled["logprobs"] = {"tokens": [" ", "a", ""], "token_logprobs": [-1, -2, -3]}
    server.script = lambda body: {"choices": [sampled]}

    def agent(task):
        return openai.OpenAI().completions.create(model="m", prompt="Once").choices[0].text == " a"

    stored = run(agent, server, tmp_path)
    (triplet,), (body,) = stored.triplets, server.bodies
    assert (body["prompt"], "messages" in body, stored.result.mean_reward) == ("Once", False, 1)
    assert (triplet.prompt_ids, text_of(triplet), triplet.logprobs) == ([7], " a", [-1, -2, -3])


@pytest.mark.slow  # LiteLLM's import
def test_litellm_and_each_sdk_recognise_a_full_context(tmp_path, monkeypatch):
    monkeypatch.setenv("LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS", "True")
    import litellm

    fields = {"messages": say("x" * 600_000), "max_tokens": 9}

    def agent(task, llm):
        root = llm.base_url.removesuffix("/v1")
        urls = {"openai": llm.base_url, "anthropic": root, "gemini": f"{root}/v1beta"}
        for provider, url in urls.items():
            with pytest.raises(litellm.ContextWindowExceededError):
                litellm.completion(f"{provider}/m", api_base=url, api_key=llm.api_key, **fields)
        with pytest.raises(openai.BadRequestError) as refused:
            openai.OpenAI().chat.completions.create(model="m", **fields)
        assert refused.value.code == "context_length_exceeded"
        with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
            anthropic.Anthropic().messages.create(model="m", **fields)
        return bool(post(llm, {"messages": say("Shorter.")}))

    agl.Trainer(model="m", engine="scripted", run=tmp_path, attempts=1).evaluate(agent, [{}])
    (rollout,) = Stored(tmp_path).rollouts
    assert rollout.reward == 1, rollout.error
