"""What a model writes when it goes wrong: odd arguments, and long runs of one thing."""

import functools
import json
import random
import time

import pytest
from chat_templates import FAMILIES, tokenizer_for
from harness import say

from agl._gateway.bodies import check_json_limits
from agl.plugin import ChatRequest
from agl_renderer import Renderer
from agl_renderer._replies import read_reply

PARAMETERS = {"type": "object", "properties": {"a": {"type": "number", "description": "A."}}}
FUNCTION = {"name": "f", "description": "Does it.", "parameters": PARAMETERS}
REQUEST = ChatRequest(say("Hi"), [{"type": "function", "function": FUNCTION}])
each_family = pytest.mark.parametrize("name", FAMILIES)


@functools.cache
def family(name):
    """Its tokenizer, its renderer, and the text of a thought and a call whose argument is 777."""
    tokenizer = tokenizer_for(name)
    renderer = Renderer(tokenizer, [tokenizer.eos_token_id])
    call = {"id": "abcdefghi", "function": {"name": "f", "arguments": {"a": 777}}}
    reply = {"role": "assistant", "reasoning_content": "Hmm.", "tool_calls": [call]}
    return tokenizer, renderer, tokenizer.decode(renderer.encode(REQUEST, reply)[1][:-1])


def refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


@each_family
def test_odd_arguments_can_be_sent_back_or_stay_text(name):
    tokenizer, renderer, written = family(name)
    nested = ["[" * depth + "]" * depth for depth in (60, 97, 900, 5000)]
    for value in ["1e999", "-1e999", "NaN", "[Infinity]", r'["\ud800"]', "9" * 5000, *nested]:
        ids = tokenizer.encode(written.replace("777", value))
        reply = renderer.parse(renderer.render(REQUEST), ids, []).message
        calls = reply.get("tool_calls", [])
        assert calls or (value in reply["content"] and value != nested[0])
        for call in calls:
            arguments = json.loads(call["function"]["arguments"].encode(), parse_constant=refuse)
            check_json_limits(
                json.dumps({"messages": [{"content": [{"input": arguments}]}]}).encode()
            )
            result = {"role": "tool", "tool_call_id": call["id"], "content": "Done."}
            later = ChatRequest([*REQUEST.messages, reply, result], REQUEST.tools)
            assert "Done." in renderer.render(later).text


@pytest.mark.parametrize("value", ["1e999", r'"\ud800"', "[" * 5000 + "]" * 5000])
def test_odd_arguments_in_an_agents_history_are_shown_as_it_wrote_them(value):
    call = {"id": "c", "function": {"name": "f", "arguments": f'{{"a": {value}}}'}}
    messages = [*say("Hi"), {"role": "assistant", "tool_calls": [call]}, *say("Well?")]
    assert f'{{"a": {value}}}' in family("qwen3")[1].render(ChatRequest(messages)).text


@each_family
def test_a_long_run_of_anything_is_parsed_in_linear_time(name):
    """Each takes milliseconds, where a quadratic pattern takes seconds."""
    tokenizer, renderer, written = family(name)
    prompt, pieces = renderer.render(REQUEST), tokenizer.encode(written)
    ends = [n for n in range(1, len(pieces)) if max(pieces[n - 1 : n + 1]) > 255]
    places = {written.index("777"), written.index("777") - 1, written.rindex("f") + 1}
    places |= {0, len(written), *(len(tokenizer.decode(pieces[:n])) for n in ends)}
    for before in (written[:place] for place in places):
        for filler in (" ", "\n", "x", "{,", before or "<", "to=functions."):
            text, began = before + filler * (30_000 // len(filler)) + ".", time.process_time()
            read_reply(text, REQUEST, renderer._template, prompt.thought)
            assert time.process_time() - began < 0.5, (before, filler)


@pytest.mark.parametrize(
    ("start", "filler"),
    [("", "a "), ("", "\n"), ("<think>", "\n"), ("", "<think>\n\n</think>"), ("", "\ufffd")],
)
def test_following_a_reply_costs_the_same_at_each_token(start, filler):
    tokenizer, renderer, _ = family("qwen3")
    prompt = renderer.render(ChatRequest(say("Hi"), REQUEST.tools, stop=["\n\n"]))
    stream_parser, stopped, ids = renderer.stream_parser(prompt), renderer.stop_checker(prompt), []
    tokens, began = tokenizer.encode(start + filler * 20_000)[:20_000], time.process_time()
    for token in tokens:
        ids.append(token)
        stream_parser.add(token)
        assert not stopped(ids)
    assert time.process_time() - began < 4


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gemma4_v5", "gptoss"])
def test_streaming_agrees_with_parsing_however_the_marks_are_mixed(name):
    tokenizer, renderer, _ = family(name)
    thinking, draws = renderer._template.thinking, random.Random(0)
    pieces = [thinking.opener, thinking.closer] * 2 + [" ", "\n", "a", "é", "<", "ST", "OP"]
    prompt = renderer.render(ChatRequest(say("Hi"), stop=["STOP"]))
    for _ in range(150):
        text = "".join(draws.choices(pieces, k=8)) + f"{thinking.format.answer}a!"
        ids, stream_parser = tokenizer.encode(text), renderer.stream_parser(prompt)
        stopped = renderer.stop_checker(prompt)
        end = next((n for n in range(1, len(ids)) if stopped(ids[:n])), len(ids))
        assert end == renderer.length_until_stop(prompt, ids), text
        thought, words = map("".join, zip(*map(stream_parser.add, ids[:end]), strict=True))
        whole = renderer.parse(prompt, ids[:end], []).message
        assert thought == whole.get("reasoning_content", ""), text
        assert whole["content"].startswith(words), text
        assert "<" in text or "STOP" in text or thinking.format.answer or words == whole["content"]
