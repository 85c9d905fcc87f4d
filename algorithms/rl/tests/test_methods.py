"""SFT's sources, several policies and overlap, through the whole machinery."""

import itertools
import threading
import time
import zlib

import pytest
import safetensors.torch
from harness import (
    Stored,
    ask,
    evaluate,
    fit_bandit,
    picture,
    post,
    run_agl,
    say,
    showing,
    vllm_reply,
    wants_b,
)

import agl
from agl_conformance._suites.bandit import journals
from agl_engine_torch._conformance import vision_model

TINY = {"precision": "float32", "max_tokens": 3, "adapters": [], "learning_rate": 2e-2}


def says_ok(task, llm):
    return float(ask(llm, task["q"]) == "ok")


def test_sft_imitates_chats_and_another_run_starts_from_its_weights(tiny, tmp_path):
    chats = [{"messages": [*say(q), {"role": "assistant", "content": "ok"}]} for q in "abcd"]
    val = [{"q": "e"}]
    trainer = agl.Trainer(
        algorithm="sft",
        chats=True,
        model=tiny,
        run=tmp_path / "sft",
        steps=25,
        save_every=99,
        **TINY,
    )
    taught = trainer.fit(says_ok, chats, val)
    assert (taught.before.mean_reward, taught.after.mean_reward) == (0, 1)

    trainer = agl.Trainer(
        algorithm="ppo", model=tmp_path / "sft", run=tmp_path / "ppo", steps=1, **TINY
    )
    assert trainer.fit(says_ok, [{"q": "a"}], val).before.mean_reward == 1


def test_a_chat_with_no_reply_is_refused_before_the_model_loads(tmp_path):
    with pytest.raises(agl.UsageError, match="row 1: no assistant's reply"):
        fit_bandit(wants_b, tmp_path, [{"messages": say("Hi")}], algorithm="sft", chats=True)


def test_sft_imitates_only_a_teachers_good_rollouts_on_training_tasks(server, tmp_path):
    server.script = lambda body: vllm_reply(body, body["messages"][0]["content"])
    tasks = [{"q": "b"}, {"q": "c"}, {"q": "d"}]

    def agent(task, llm):
        return float(ask(llm, task["q"]) != "c")

    evaluate(agent, server, tmp_path / "teacher", tasks)
    settings = {"algorithm": "sft", "teacher": tmp_path / "teacher/run"}
    fit_bandit(agent, tmp_path, tasks[:2], tasks[2:], **settings)
    assert {tuple(t.response_ids) for t in journals[f"bandit in {tmp_path}"].trained} == {(1,)}


def test_two_adapters_learn_opposite_roles_and_the_frozen_agent_does_not_move(tiny, tmp_path):
    digit = {"type": "json_schema", "json_schema": {"schema": {"enum": [0, 1, 2]}}}

    def team(task, llm):
        for name, sign in (("high", 1), ("low", -1), ("witness", 0)):
            _, reply = post(
                llm, {"messages": say(task["q"]), "response_format": digit}, {"AGL-Agent": name}
            )
            text = reply["choices"][0]["message"]["content"]
            agl.emit_reward(sign * int(text), agent=name)
        return 0.0

    run, tasks = tmp_path / "run", [{"q": "Hi"}]
    settings = TINY | {
        "learning_rate": 1e-2,
        "group_size": 16,
        "max_tokens": 4,
        "val_temperature": 1.0,
        "save_every": 99,
    }
    trainer = agl.Trainer(model=tiny, run=run, policies=["high", "low"], steps=10, **settings)
    trainer.fit(team, tasks, [{"q": "Hi", "n": n} for n in range(16)])
    trajectories = Stored(run).trajectories

    def held_out(name, step):
        ended = [t for t in trajectories if (t.rollout.mode, t.rollout.step) == ("val", step)]
        return [call for each in ended for call in each.triplets if call.agent == name]

    for name, best in (("high", 2), ("low", 0)):
        before, after = (
            [c.step_reward for c in held_out(name, step)].count(best) for step in (0, 10)
        )
        assert before < 13 <= after, name
    for before, after in zip(held_out("witness", 0), held_out("witness", 10), strict=True):
        assert after.response_ids == before.response_ids
        assert after.logprobs == pytest.approx(before.logprobs, abs=1e-4)

    assert run_agl("export", run, tmp_path / "out").returncode == 0
    first, second = (
        safetensors.torch.load_file(tmp_path / f"out/policy-{n}/model.safetensors") for n in (1, 2)
    )
    assert any((first[name] != second[name]).any() for name in first)


def test_with_overlap_one_slow_rollout_holds_up_no_step_and_is_dropped_as_stale(tmp_path):
    order, released = itertools.count(), threading.Event()

    def agent(task, llm):
        reward = wants_b(task, llm)
        if next(order) == 0:
            while not list(tmp_path.glob("run/checkpoints/step-00000[4-9]")):
                time.sleep(0.01)
            released.set()
        return reward

    settings = {"overlap": 1, "max_staleness": 2, "tasks_per_step": 2, "timeout": 60, "attempts": 1}
    stored = fit_bandit(agent, tmp_path, steps=10, probe_size=8, **settings)
    assert released.is_set()
    assert [r.step for r in stored.rollouts if r.dropped == "stale"][:8] == [1] * 8
    assert all(r.trained != bool(r.dropped) for r in stored.rollouts)
    assert max(r.notes["trained_at"] - r.step for r in stored.rollouts if r.trained) in (1, 2)
    assert max(metrics.get("staleness", 0) for metrics in stored.metrics.values()) > 0


def test_each_algorithm_trains_on_images(server, tmp_path):
    model = vision_model(tmp_path / "model")
    tasks = [{"shot": picture(n), "answer": "ok"} for n in range(2)]

    def agent(task, llm):
        return 1 + zlib.crc32(ask(llm, showing(task["shot"])).encode()) % 9

    teacher = {"teacher": str(tmp_path / "run")}
    server.script = lambda body: vllm_reply(body, "ok")
    evaluate(agent, server, tmp_path, tasks, adapters=[])
    cases = [("ppo", {}), ("dpo", {"group_size": 4}), ("sft", teacher)]
    cases += [("sft", {"reference": "answer"}), ("grpo", {"teacher": model, "group_size": 4})]
    for number, (name, more) in enumerate(cases):
        run = tmp_path / str(number)
        agl.Trainer(algorithm=name, model=model, run=run, steps=1, **TINY | more).fit(agent, tasks)
        weights = safetensors.torch.load_file(max(run.glob("checkpoints/*/adapter_*.safetensors")))
        assert all(weight.any() for key, weight in weights.items() if "lora_B" in key) and weights
