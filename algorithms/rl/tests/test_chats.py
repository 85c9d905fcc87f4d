"""Chats read the same from JSON and from Arrow."""

import json

import pyarrow
import pytest
from harness import picture, say, showing

from agl import UsageError
from agl_algorithm_rl._chats import read_chat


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


def test_a_reply_of_weight_0_is_not_imitated():
    replies = [{"role": "assistant", "content": "ok", "weight": w} for w in (0, 1, None)]
    messages = [message for reply in replies for message in (*say("Go."), reply)]
    assert read_chat({"messages": messages}, 1).replies == [3, 5]


@pytest.mark.parametrize(
    ("change", "words"),
    [({"tools": "oops"}, "`tools` holds text"), ({"functions": [{}]}, "as `tools`")],
)
def test_a_chat_that_would_be_misread_is_refused(change, words):
    with pytest.raises(UsageError, match=f"row 7: .*{words}"):
        read_chat(chat("weather", "city", "Oslo") | change, 7)


def test_trls_column_of_images_reaches_the_messages():
    reply, (image, text) = {"role": "assistant", "content": "ok"}, showing(url := picture())
    for content, column in (
        ([{"type": "image", "text": None}, text], {"images": [url]}),
        ([{"type": "image", "image": url}, text], {}),
        (text["text"], {"image": url}),
    ):
        read = read_chat({"messages": [*say(content), reply], **column}, 1)
        assert read.messages[0]["content"] == [image, text]
    plain = {"messages": [*say("Go."), reply]}
    assert read_chat(plain | {"image": "python:3.11"}, 1).messages == plain["messages"]
    with pytest.raises(UsageError, match="places for 1 images, and it holds 2"):
        read_chat({"messages": [*say([{"type": "image"}]), reply], "images": [url, url]}, 1)
