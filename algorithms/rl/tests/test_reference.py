"""The supervised stage that `reference` puts before RL, and distillation from a teacher."""

import json
import shutil

import pytest
import safetensors.torch
import transformers
from harness import Stored, agent_file, ask, fit_bandit, post, say, wants_b

import agl
from agl_algorithm_rl._teacher import distilled
from agl_conformance._suites.bandit import journals

TASKS = [{"id": n, "wanted": "c"} for n in range(6)]
TINY = {"precision": "float32", "max_tokens": 3, "adapters": [], "save_every": 99}


def test_it_imitates_and_then_moves_on_to_rl_and_validation_is_the_models_own(tmp_path):
    val = [{"id": n, "wanted": "c"} for n in range(10, 40)]
    settings = {"reference": "wanted", "val_temperature": 1.0, "tasks_per_step": 2}
    stored = fit_bandit(wants_b, tmp_path, TASKS, val, steps=6, **settings)
    trained = journals[f"bandit in {tmp_path}"].trained
    assert [(t.response_ids, t.logprobs) for t in trained[:12]] == [([2], [])] * 12
    assert bytes(trained[0].prompt_ids).decode() == json.dumps(say("Pick a letter."))
    assert trained[12:] and all(t.logprobs for t in trained[12:])
    scores = {step: m["val_reward"] for step, m in stored.metrics.items() if "val_reward" in m}
    assert list(scores) == [0, 2, 6] and scores[0] < scores[2] < scores[6]
    assert ["reward" in stored.metrics[step] for step in (2, 3)] == [False, True]
    assert all(t.triplets[0].logprobs for t in stored.trajectories if t.rollout.mode == "val")


def test_a_resumed_run_keeps_its_stage_and_measures_kl_from_the_stages_end(tmp_path):
    settings = {"reference": "wanted", "kl_coef": 0.1, "tasks_per_step": 2, "group_size": 16}
    whole = fit_bandit(wants_b, tmp_path / "whole", TASKS, steps=5, reference_steps=1, **settings)
    fit_bandit(wants_b, tmp_path / "parts", TASKS, steps=3, **settings)
    parts = fit_bandit(wants_b, tmp_path / "parts", TASKS, steps=5, **settings)
    assert whole.metrics[2]["kl"] < 1e-12 < whole.metrics[5]["kl"]
    assert parts.metrics[5]["kl"] == pytest.approx(whole.metrics[5]["kl"])


def test_only_references_that_earn_the_reward_are_imitated(tmp_path):
    tasks = [{"right": "b"}, {"right": "a"}, {"right": None}, {}]
    stored = fit_bandit(wants_b, tmp_path, tasks, algorithm="sft", reference="right")
    assert [t.response_ids for t in journals[f"bandit in {tmp_path}"].trained] == [[1], [1]]
    assert {r.task["right"]: r.dropped for r in stored.rollouts} == {
        "b": None,
        "a": "reference_failed",
    }
    assert "is not imitated: the task" in (tmp_path / "run/run.log").read_text()


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("rihgt", "no training task has a column 'rihgt'. Name one of 'right', 'blank'"),
        ("blank", "blank is empty for every training task"),
        ("math:sqrt", r"math:sqrt fails on the task .*TypeError"),
        ("right", r"none of the first 1 references earns success_reward \(1\).* earned 0"),
    ],
)
def test_a_reference_that_cannot_work_stops_the_run(tmp_path, reference, message):
    with pytest.raises(agl.AGLError, match=message):
        fit_bandit(wants_b, tmp_path, [{"right": "a", "blank": ""}], reference=reference)


def test_a_function_gives_a_tool_call_and_an_answer_to_the_chosen_agent(tiny, tmp_path):
    tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
    source = """
def solve(task):
    return [{"tool_calls": [{"function": {"name": "f", "arguments": task}}]}, task["n"] * 2]
"""

    def team(task, llm):
        with agl.agent("planner"):
            ask(llm, "Plan.")
        body, named = {"messages": say("Hi"), "tools": [tool]}, {"AGL-Agent": "worker"}
        called = post(llm, body, named)[1]["choices"][0]["message"]
        (call,) = called["tool_calls"]
        result = str(json.loads(call["function"]["arguments"])["n"] * 2)
        body["messages"] += [
            called,
            {"role": "tool", "tool_call_id": call["id"], "content": result},
        ]
        return float(post(llm, body, named)[1]["choices"][0]["message"]["content"] == result)

    settings = TINY | {"reference": agent_file(tmp_path, source), "agent_match": "worker"}
    agl.Trainer(model=tiny, run=tmp_path / "run", steps=1, **settings).fit(team, [{"n": 21}])
    stored = Stored(tmp_path / "run")
    planner, first, second = stored.triplets
    decode = transformers.AutoTokenizer.from_pretrained(tiny).decode
    assert planner.logprobs and '"n": 21' in decode(first.response_ids)
    assert decode(second.response_ids).startswith("42") and second.continues
    assert stored.metrics[1]["trained_tokens"] == len(first.response_ids + second.response_ids)


def test_the_schedule_sets_the_size_of_the_engines_step(tiny, tmp_path):
    settings = TINY | {"algorithm": "sft", "reference": "q", "learning_rate": 1e-3, "steps": 1}
    trainer = agl.Trainer(model=tiny, run=tmp_path, warmup_steps=4, reference_rate=2, **settings)
    trainer.fit(lambda task, llm: float(ask(llm, "Hi") == "ok"), [{"q": "ok"}])
    saved = tmp_path / "checkpoints/step-000001/adapter_model.safetensors"
    moved = [
        w.abs().max() for name, w in safetensors.torch.load_file(saved).items() if "_B" in name
    ]
    assert max(moved).item() == pytest.approx(1e-3 * 2 / 4, rel=1e-3)  # Adam's first is its rate


def test_a_tokens_advantage_mixes_the_reward_and_the_teacher():
    assert distilled(2.0, [-1.0, -3.0], [-2.0, -1.0], 0.25) == [1.25, 2.0]


def test_with_equal_rewards_a_student_still_moves_to_its_teacher(tiny, tmp_path):
    def says_ok(task, llm):
        return float(ask(llm, "Hi") == "ok")

    def fit(run, **settings):
        trainer = agl.Trainer(
            model=tiny, run=tmp_path / run, **TINY | {"learning_rate": 1e-2} | settings
        )
        trainer.fit(
            says_ok if "reference" in settings else lambda task, llm: says_ok(task, llm) * 0,
            [{"q": "ok"}],
        )
        return Stored(tmp_path / run).metrics

    fit("teacher", algorithm="sft", reference="q", steps=15)
    metrics = fit("student", teacher=tmp_path / "teacher", steps=10, group_size=24, max_tokens=1)
    first, last = (sum(metrics[n]["teacher_kl"] for n in each) for each in ((1, 2), (9, 10)))
    assert last < 0.7 * first

    other = shutil.copytree(tiny, tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids["e"], ids["s"] = ids["s"], ids["e"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(agl.UsageError, match="has another tokenizer"):
        fit("refused", teacher=other)
