"""A conversation is stored once, and read back whole."""

import json

from harness import evaluate, post, say, vllm_reply


def test_bytes_grow_with_the_turns_and_not_with_their_square(server, tmp_path):
    def tokens(messages):
        return [byte for message in messages for byte in (*message["content"].encode(), 0)]

    def model(body):
        prompt = tokens(body["messages"])
        return vllm_reply(body, "Noted.") | {"prompt_token_ids": prompt, "usage": {}}

    def agent(task, llm):
        messages = []
        for turn in range(task["turns"]):
            messages += say(f"The tool says {turn:03}. " * 5)
            if turn == 5:
                messages[2] = say("Rewritten.")[0]
            messages.append(post(llm, {"messages": messages})[1]["choices"][0]["message"])
        return 0.0

    server.script = model
    stored = evaluate(agent, server, tmp_path, [{"turns": 10}, {"turns": 100}], concurrency=1)
    short, long = (len(json.dumps([vars(span) for span in spans])) for spans in stored.spans)
    assert long < 12 * short
    calls = [call.attributes for each in stored.trajectories for call in each.calls]
    assert [call["messages"] for call in calls] == [body["messages"] for body in server.bodies]
    assert all(call["prompt_ids"] == tokens(call["messages"]) for call in calls)
