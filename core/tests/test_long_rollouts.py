"""A conversation is stored once, and read back whole."""

import json
import weakref

from harness import evaluate, post, say, vllm_reply

from agl._contracts import triplets
from agl._gateway.recorder import Recorder
from agl._training import session
from agl.plugin import Triplet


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


def test_an_evaluation_holds_few_conversations_at_once(server, tmp_path, monkeypatch):
    read, forget, alive, held, sizes = session.read_trajectory, Recorder.forget, [], [], []

    async def reading(*args):
        held.append(sum(each() is not None for each in alive))
        alive.append(weakref.ref(trajectory := await read(*args)))
        return trajectory

    def forgetting(self, ids):
        sizes.append(len(self._attempts))
        forget(self, ids)

    monkeypatch.setattr(session, "read_trajectory", reading)
    monkeypatch.setattr(Recorder, "forget", forgetting)
    tasks = [{}] * 200
    evaluate(
        lambda task, llm: post(llm, {"messages": say("hi")})[0],
        server,
        tmp_path,
        tasks,
        concurrency=16,
    )
    assert len(held) == 200 and max(held) <= 1
    assert max(sizes) < 120


def test_a_prompt_is_matched_with_all_earlier_calls_in_one_pass(monkeypatch):
    compared, extends = [], triplets._extends
    monkeypatch.setattr(triplets, "_extends", lambda *a: compared.append(1) or extends(*a))
    calls = [Triplet([n] + [0] * n, [1]) for n in range(100)]
    histories = triplets._PrefixIndex(calls)
    assert histories.has_prefix_of([*calls[7].prompt_ids, 1, 5, 5], [])
    assert not histories.has_prefix_of([7] + [0] * 200, [])
    assert len(compared) == 3
