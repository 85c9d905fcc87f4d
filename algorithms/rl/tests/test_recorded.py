"""A recorded conversation that opens as a held-out task does is not imitated."""

import asyncio

import pytest
from harness import ask, fit_bandit, say

import agl
from agl._storage.run_folder import RunFolder
from agl.plugin import Outcome, Resource, Rollout, Span
from agl.serving import open_store
from agl_conformance._suites.bandit import journals


async def record(path, openings):
    with RunFolder.locked(path) as folder:
        store = await open_store(folder.store_url)
        await store.put_resource(folder.id, Resource("llm", "model", "m"))
        for text, letter in openings.items():
            await store.enqueue([Rollout(letter, folder.id, {"agl.conversation": letter}, "eval")])
            id = (await store.claim(folder.id, "host", 1, 60))[0].attempt.id
            reply = {"message": {"role": "assistant", "content": letter}, "finish_reason": "stop"}
            messages = [{"role": "system", "content": "It is Monday."}, *say(text)]
            call = {"messages": messages, "tools": [], "choices": [reply], "token_error": "none"}
            await store.add_spans(id, [Span("s", id, "chat", "model", 0, 1, attributes=call)])
            await store.finish(id, Outcome(1.0))
        await store.close()


def test_held_out_tasks_are_left_out_of_recorded_conversations(tmp_path):
    def fit(name, *held_out):
        val = [{"q": text} for text in held_out]
        settings = {"algorithm": "sft", "teacher": tmp_path / "use"}
        fit_bandit(
            lambda task, llm: len(ask(llm, task["q"])), tmp_path / name, None, val, **settings
        )
        return {each.response_ids[0] for each in journals[f"bandit in {tmp_path / name}"].trained}

    asyncio.run(record(tmp_path / "use", {"Where is it?": "a", "Cancel it.": "c"}))
    assert fit("some", "Where is it?", "Other.") == {2}
    with pytest.raises(agl.UsageError, match="opens as a held-out task does"):
        fit("all", "Where is it?", "Cancel it.")
