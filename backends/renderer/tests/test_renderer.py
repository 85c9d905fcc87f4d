import copy
import json

import pytest
from harness import say

from agl import UsageError
from agl.plugin import ChatRequest, RequestError
from agl_renderer import Renderer

TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds."}}]
HERMES_CALL = '<tool_call>\n{"name":"add","arguments":{"a":1}}\n</tool_call>'


def template(call="", content="m.content"):
    """A ChatML template that lists its tools, and writes each call `c` as given."""
    return (
        "{% if tools %}TOOLS {{ tools | tojson }}{% endif %}{% for m in messages %}"
        f"<|im_start|>{{{{ m.role }}}}\n{{{{ {content} }}}}"
        f"{{% for c in m.tool_calls or [] %}}{call}{{% endfor %}}"
        "<|im_end|>{{ '\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}{% endif %}"
    )


def renderer_for(tokenizer, chat_template=None):
    tokenizer = copy.copy(tokenizer)
    tokenizer.chat_template = chat_template or tokenizer.chat_template
    return Renderer(tokenizer, [tokenizer.eos_token_id])


def turn(renderer, tokenizer, request, text, *, ended=True):
    """Answer letter by letter: tokens that encoding the text would never give."""
    prompt = renderer.render(request)
    ids = [id for letter in text for id in tokenizer.encode(letter)]
    ids += [tokenizer.eos_token_id] * ended
    return prompt.ids + ids, renderer.parse(prompt, ids, [])


def afresh(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize("ended", [True, False])
def test_a_repeated_reply_continues_with_its_sampled_tokens(tokenizer, ended):
    renderer, messages, seen = renderer_for(tokenizer), say("Hi"), []
    for _ in range(3):
        ids = renderer.render(ChatRequest(messages)).ids
        assert ids[: len(seen)] == seen
        assert tokenizer.decode(ids) == tokenizer.decode(afresh(tokenizer, messages))
        seen, choice = turn(renderer, tokenizer, ChatRequest(messages), "hello there", ended=ended)
        messages = [*messages, choice.message, *say("More")]
    assert ids != afresh(tokenizer, messages[:-2])
    assert choice.finish_reason == ("stop" if ended else "length")


def test_an_edited_history_or_another_conversation_is_rendered_afresh(tokenizer):
    renderer = renderer_for(tokenizer)
    _, choice = turn(renderer, tokenizer, ChatRequest(say("Hi")), "hello there")
    for request in (
        ChatRequest([*say("Hi"), {"role": "assistant", "content": "hello you"}, *say("More")]),
        ChatRequest([*say("Ho"), choice.message, *say("More")]),
        ChatRequest([*say("Hi"), choice.message, *say("More")], conversation="another"),
    ):
        assert renderer.render(request).ids == afresh(tokenizer, request.messages)


def test_reasoning_that_the_template_drops_is_not_spliced_back(tokenizer):
    renderer = renderer_for(tokenizer, template(content="m.content.split('</think>')[-1]"))
    _, choice = turn(renderer, tokenizer, ChatRequest(say("Hi")), "<think>secret</think>hello")
    ids = renderer.render(ChatRequest([*say("Hi"), choice.message, *say("More")])).ids
    assert "hello" in tokenizer.decode(ids)
    assert "secret" not in tokenizer.decode(ids)


def test_a_stop_string_ends_the_reply_and_stays_out_of_the_history(tokenizer):
    renderer, request = renderer_for(tokenizer), ChatRequest(say("Hi"), stop=["END"])
    prompt = renderer.render(request)
    ids = [id for letter in "ok END" for id in tokenizer.encode(letter)]
    assert [renderer.stopped(prompt, ids[:n]) for n in (4, 5, 6)] == [False, False, True]
    choice = renderer.parse(prompt, ids, [])
    assert (choice.message["content"], choice.finish_reason, choice.token_ids) == (
        "ok ",
        "stop",
        ids,
    )
    messages = [*say("Hi"), choice.message, *say("More")]
    assert renderer.render(ChatRequest(messages)).ids == afresh(tokenizer, messages)


@pytest.mark.parametrize(
    ("chat_template", "written", "listing"),
    [
        (None, HERMES_CALL, "<tools>"),
        (template("<tool_call>\n{{ c.function | tojson }}\n</tool_call>"), HERMES_CALL, "TOOLS"),
        (
            template(
                '{"name": "{{ c.function.name }}", '
                '"parameters": {{ c.function.arguments | tojson }}}'
            ),
            '{"name":"add","parameters":{"a":1}}',
            "TOOLS",
        ),
        (
            template("[CALLS] [{{ c.function | tojson }}]"),
            '[CALLS] [{"name":"add","arguments":{"a":1}}]',
            "TOOLS",
        ),
        (template("<function={{ c.function.name }}>"), HERMES_CALL, "<tools>"),
    ],
    ids=["no tools", "tags", "bare", "list", "not json"],
)
def test_tool_calls_follow_the_template_and_continue_exactly(
    tokenizer, chat_template, written, listing
):
    renderer = renderer_for(tokenizer, chat_template)
    seen, choice = turn(renderer, tokenizer, ChatRequest(say("1+1"), TOOLS), written)
    (call,) = choice.message["tool_calls"]
    assert (choice.finish_reason, choice.message["content"]) == ("tool_calls", None)
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == (
        "add",
        {"a": 1},
    )
    assert listing in tokenizer.decode(seen)

    result = {"role": "tool", "tool_call_id": call["id"], "content": "forty-two"}
    ids = renderer.render(ChatRequest([*say("1+1"), choice.message, result], TOOLS)).ids
    assert ids[: len(seen)] == seen
    assert "forty-two" in tokenizer.decode(ids[len(seen) :])


def test_words_and_several_calls_share_a_reply(tokenizer):
    request = ChatRequest(say("?"), TOOLS)
    _, choice = turn(
        renderer_for(tokenizer), tokenizer, request, f"Sure.\n{HERMES_CALL}\n{HERMES_CALL}"
    )
    assert choice.message["content"] == "Sure."
    assert len({call["id"] for call in choice.message["tool_calls"]}) == 2


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>{"name": "add", "arguments": {"a": </tool_call>',
        '<tool_call>{"name": "add", "arguments": "a"}</tool_call>',
        "<tool_call>[]</tool_call>",
        f"{HERMES_CALL}<tool_call>",
    ],
)
def test_a_malformed_call_reaches_the_agent_as_text_and_keeps_its_tokens(tokenizer, text):
    _, choice = turn(renderer_for(tokenizer), tokenizer, ChatRequest(say("?"), TOOLS), text)
    assert choice.message == {"role": "assistant", "content": text}
    assert tokenizer.decode(choice.token_ids[:-1]) == text


def test_json_output_beside_tools_allows_either(tokenizer):
    renderer = renderer_for(tokenizer)
    request = ChatRequest(say("?"), TOOLS, response_format={"type": "json_object"})
    assert len(renderer.render(request).schema["anyOf"]) == 2
    for name, finish in (("add", "tool_calls"), ("Ada", "stop")):
        text = json.dumps({"name": name, "arguments": {}})
        assert turn(renderer, tokenizer, request, text)[1].finish_reason == finish


def test_an_image_is_an_error_and_text_parts_are_text(tokenizer):
    renderer, text = renderer_for(tokenizer), {"type": "text", "text": "Hi"}
    assert renderer.render(ChatRequest(say([text]))).ids == afresh(tokenizer, say("Hi"))
    with pytest.raises(RequestError, match="image_url"):
        renderer.render(ChatRequest(say([text, {"type": "image_url", "image_url": {"url": "x"}}])))


def test_a_template_without_a_system_role_still_shows_the_instructions(tokenizer):
    refusing = template(content="raise_exception('no system') if m.role == 'system' else m.content")
    messages = [{"role": "developer", "content": "Be brief."}, *say("Hi")]
    assert (
        "user\nBe brief.\n\nHi"
        in renderer_for(tokenizer, refusing).render(ChatRequest(messages)).text
    )


def test_a_model_without_a_chat_template_is_refused(tokenizer):
    bare = copy.copy(tokenizer)
    bare.chat_template = None
    with pytest.raises(UsageError, match="no chat template"):
        Renderer(bare, [2])


def test_remembered_turns_are_bounded(tokenizer, monkeypatch):
    monkeypatch.setattr("agl_renderer._reply_cache._MAX_TOKENS", 200)
    renderer = renderer_for(tokenizer)
    for n in range(50):
        turn(renderer, tokenizer, ChatRequest(say("Hi"), conversation=str(n)), "hello")
    assert 0 < sum(len(kept.ids) for kept in renderer._reply_cache._entries.values()) <= 200
