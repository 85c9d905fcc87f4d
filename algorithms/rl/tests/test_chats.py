"""Rows for SFT, in the layouts that people have them in."""

import json

import pyarrow
import pytest
from chat_templates import tokenizer_for
from harness import picture, say, showing

from agl import UsageError
from agl.plugin import RequestError, Triplet
from agl_algorithm_rl._chat_tokens import encode_chat
from agl_algorithm_rl._chats import read_chat
from agl_renderer import Renderer

SYSTEM = {"role": "system", "content": "Be brief."}
ASKED, LIMA = {"role": "user", "content": "Peru?"}, {"role": "assistant", "content": "Lima"}
SHAREGPT = [{"from": "human", "value": "Peru?"}, {"from": "gpt", "value": "Lima"}]


def chat(tool, key, value, **schema):
    parameters = {"type": "object", "properties": {key: {"type": "string"}}, **schema}
    call = {"id": "c", "type": "function", "function": {"name": tool, "arguments": {key: value}}}
    return {
        "tools": [{"type": "function", "function": {"name": tool, "parameters": parameters}}],
        "messages": [*say("Go."), {"role": "assistant", "content": None, "tool_calls": [call]}],
    }


def test_arrows_padding_and_json_text_change_nothing():
    rows = [chat("weather", "city", "Oslo"), chat("price", "ticker", None, required=["ticker"])]
    as_text = [{key: json.dumps(value) for key, value in row.items()} for row in rows]
    for source in (rows, pyarrow.Table.from_pylist(rows).to_pylist(), as_text):
        read = [read_chat(row, 1) for row in source]
        assert [{"tools": each.tools, "messages": each.messages} for each in read] == rows


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": SHAREGPT, "id": 7},
        {"conversations": json.dumps(SHAREGPT), "messages": None},
        {"messages": SHAREGPT, "prompt": "Peru?", "answer": "lima"},
        {"conversation": [ASKED | {"role": "Human", "timestamp": 1}, LIMA | {"refusal": None}]},
        {"instruction": "Peru?", "input": "", "output": "Lima", "text": "### Instruction: ..."},
        {"instruction": "Peru?", "context": "", "response": "Lima", "category": "places"},
        {"input": "Peru?", "output": "Lima"},
        {"question": "Peru?", "answer": "Lima"},
        {"prompt": "Peru?", "completion": "Lima", "answer": "lima", "label": True},
        {"prompt": [ASKED], "completion": [LIMA]},
        {"prompt": json.dumps([ASKED]), "completion": LIMA},
        {"messages": [ASKED], "completion": "Lima"},
    ],
)
def test_each_layout_gives_the_same_chat_as_messages(row):
    assert read_chat(row, 1) == read_chat({"messages": [ASKED, LIMA]}, 1)
    wanted = read_chat({"messages": [SYSTEM, ASKED, LIMA]}, 1)
    assert read_chat(row | {"system": "Be brief."}, 1) == wanted


def test_alpacas_input_and_history_join_the_chat():
    row = {"instruction": "Add.", "input": "2 + 2", "output": 4, "history": [["Peru?", "Lima"]]}
    read = read_chat(row, 1)
    assert read.messages == [ASKED, LIMA, *say("Add.\n\n2 + 2"), LIMA | {"content": "4"}]
    assert read.replies == [1, 3]


def test_a_completion_that_is_json_stays_text():
    for text in ('{"role": "user"}', '[{"role": "admin"}]', "[1]"):
        assert read_chat({"prompt": "?", "completion": text}, 1).messages[1]["content"] == text


def test_sharegpts_calls_and_results_become_openais():
    row = chat("weather", "city", "Oslo")
    (tool,), (call,) = row["tools"], row["messages"][1]["tool_calls"]
    turns = [("human", "Go."), ("function_call", json.dumps(call["function"]))]
    turns += [("observation", "Rain."), ("gpt", "Lima")]
    conversations = [{"from": who, "value": text} for who, text in turns]
    read = read_chat({"conversations": conversations, "tools": json.dumps([tool["function"]])}, 1)
    del call["id"]
    assert read.messages == [*row["messages"], {"role": "tool", "content": "Rain."}, LIMA]
    assert (read.tools, read.replies) == (row["tools"], [1, 3])


@pytest.mark.parametrize(
    ("key", "no", "yes"),
    [("weight", 0, 1.0), ("train", False, True), ("loss_mask", 0, 1), ("masked", True, False)],
)
def test_a_masked_reply_is_not_imitated(key, no, yes):
    messages = [
        each for flag in (no, yes, None) for each in (ASKED | {key: no}, LIMA | {key: flag})
    ]
    assert read_chat({"messages": messages}, 1).replies == [3, 5]


def test_the_replies_of_a_prompt_are_not_imitated():
    row = {"prompt": [ASKED, LIMA, ASKED], "completion": [LIMA, ASKED, LIMA], "system": "Hi."}
    assert read_chat(row, 1).replies == [4, 6]


def replying(**fields):
    return {"messages": [ASKED, {"role": "assistant", **fields}]}


@pytest.mark.parametrize(
    ("row", "words"),
    [
        (replying(value="Lima"), "`value`"),
        (replying(content="", refusal="No."), "`refusal`"),
        (replying(content=[{"type": "text", "content": "Lima"}]), "key `content`"),
        (replying(content=[{"type": "text", "text": "Lima", "train": False}]), "`train`"),
        (replying(content=" "), "empty"),
        (replying(content="Lima", mask=True), "`mask`"),
        (replying(content="Lima", learn=False), "`learn`"),
        (replying(content="Lima", weight=0.5), "`weight`"),
        (replying(content="Lima", weight=1, loss=False), "`weight` and `loss`"),
        (replying(content="Lima", thinking="A.", reasoning="B."), "`reasoning`, `thinking`"),
        (replying(tool_calls=[{"function": {"name": "f", "args": {"a": 1}}}]), "`args`"),
        ({"messages": [ASKED | {"train": True}, LIMA]}, "`train` asks to learn a user"),
        ({"conversations": [{"from": "human", "text": "Peru?"}, LIMA]}, "`text`"),
        ({"conversations": [{"from": "narrator", "value": "Peru?"}, LIMA]}, "narrator"),
        ({"conversations": [*SHAREGPT, ASKED], "chosen": LIMA}, "`chosen`"),
        ({"instruction": "Peru?", "output": "", "answer": "Lima"}, "empty"),
        ({"instruction": "Be brief.", "question": "Peru?", "output": "Lima"}, "`question`"),
        ({"prompt": "Peru?", "reply": "Lima"}, "`prompt`, `reply`"),
        ({"prompt": "Peru?", "completion": "Quito", "label": False}, "`label`"),
        ({"prompt": "Peru?", "completion": "Lima", "reasoning": "Hmm."}, "`reasoning`"),
        ({"messages": [SYSTEM, ASKED, LIMA], "system": "Be long."}, "`system`"),
        (replying(content="Lima") | {"loss_mask": [0, 0]}, "`loss_mask`"),
        (replying(content="Lima") | {"weight": 2}, "`weight`"),
        (replying(content="Lima") | {"tools": "oops"}, "`tools` holds text"),
        (replying(content="Lima") | {"functions": [{}]}, "as `tools`"),
    ],
)
def test_a_row_that_would_be_misread_is_refused_by_name(row, words):
    with pytest.raises(UsageError, match=f"row 7: .*{words}"):
        read_chat(row, 7)


class Encoder:
    def __init__(self, family):
        self._tokenizer = tokenizer_for(family)
        self._renderer = Renderer(self._tokenizer, [self._tokenizer.eos_token_id])

    def encode(self, request, reply):
        return Triplet(*self._renderer.encode(request, reply))

    def texts(self, row, **defaults):
        (call,) = encode_chat(self, read_chat(row, 1), None, defaults)
        return self._tokenizer.batch_decode([call.prompt_ids, call.response_ids])


THOUGHTS = [
    replying(content="Lima", thinking="Hmm."),
    replying(content="Lima", reasoning="Hmm.", reasoning_content="Hmm."),
    replying(content=[{"type": "thinking", "thinking": "Hmm."}, {"type": "text", "text": "Lima"}]),
    replying(content="<think>Hmm.</think>Lima") | {"reasoning": "Hmm."},
]


@pytest.mark.parametrize("row", THOUGHTS)
def test_a_thought_is_learned_and_is_dropped_only_if_the_run_says_so(row):
    assert Encoder("qwen3").texts(row)[1] == "<think>\nHmm.\n</think>\n\nLima<|im_end|>"
    with pytest.raises(RequestError, match="`thinking`"):
        Encoder("qwen3_5_nothink").texts(row)
    assert Encoder("qwen3").texts(row, reasoning_effort="none")[1] == "Lima<|im_end|>"


def test_a_rows_own_template_variables_come_before_the_runs():
    qwen, off = Encoder("qwen3"), {"chat_template_kwargs": {"enable_thinking": False}}
    for own, run, thinks in (
        (off, {}, False),
        ({"enable_thinking": "False"}, {"reasoning_effort": "high"}, False),
        ({"reasoning_effort": "low"}, off, True),
        ({"chat_template_kwargs": {"enable_thinking": None}}, off, False),
    ):
        prompt, _ = qwen.texts(replying(content="Lima") | own, **run)
        assert prompt.endswith("assistant\n" if thinks else "</think>\n\n")


def test_trls_column_of_images_reaches_the_messages():
    reply, (image, text) = {"role": "assistant", "content": "ok"}, showing(url := picture())
    for content, column in (
        ([{"type": "image", "text": None}, text], {"images": [url]}),
        ([{"type": "image", "image": url}, text], {}),
        (text["text"], {"image": url}),
        (f"<image>\n{text['text']}", {"image": url}),
    ):
        read = read_chat({"messages": [*say(content), reply], **column}, 1)
        assert read.messages[0]["content"] == [image, text]
    plain = {"messages": [*say("Go."), reply]}
    assert read_chat(plain | {"image": "python:3.11"}, 1).messages == plain["messages"]
    with pytest.raises(UsageError, match="places for 1 images, and it holds 2"):
        read_chat({"messages": [*say([{"type": "image"}]), reply], "images": [url, url]}, 1)
