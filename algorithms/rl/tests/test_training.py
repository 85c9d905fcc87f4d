"""GRPO through the whole machinery, on the torch engine."""

import json
import math
import shutil

import openai
import pydantic
import pytest
import torch
import transformers
from harness import SMOL, Stored, ask, post, run_agl, say

import agl
from agl_engine_torch import TorchLearner

TASKS = [{"q": word} for word in ("one", "two", "three")]


def solve(task, llm):
    return sum(map(ord, ask(llm, task["q"]))) % 7


def fit(model, run, agent=solve, tasks=TASKS, val=None, **settings):
    defaults = {"steps": 2, "group_size": 4, "max_tokens": 6, "precision": "float32"}
    return agl.Trainer(model=model, run=run, **defaults | settings).fit(agent, tasks, val)


@pytest.fixture
def trained_on(monkeypatch):
    """The triplets of each gradient step."""
    updates, update = [], TorchLearner.step

    async def spy(self, triplets, loss, **options):
        updates.append(triplets)
        return await update(self, triplets, loss, **options)

    monkeypatch.setattr(TorchLearner, "step", spy)
    return updates


@pytest.mark.slow
def test_a_real_model_learns_the_rewarded_word_and_exports(tmp_path):
    question = "Is {} good? Answer Yes or No."

    @agl.rollout
    def contrary(task, llm):
        return float(ask(llm, question.format(task["thing"])) == "No")

    tasks = [{"thing": thing} for thing in ("tea", "music", "sleep", "summer")]
    settings = {"steps": 4, "group_size": 16, "max_tokens": 1, "learning_rate": 3e-4}
    fit(SMOL, tmp_path / "run", contrary, tasks, **settings)
    assert run_agl("export", tmp_path / "run", tmp_path / "out").returncode == 0

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    before, after = (
        transformers.AutoModelForCausalLM.from_pretrained(name) for name in (SMOL, tmp_path / "out")
    )
    unseen = tokenizer.apply_chat_template(
        say(question.format("bread")), add_generation_prompt=True, return_tensors="pt"
    )
    (no,) = tokenizer.encode("No")
    chances = [model(**unseen).logits[0, -1].softmax(-1)[no].item() for model in (before, after)]
    assert chances[0] < 0.3 < 0.6 < chances[1]

    trainer = agl.Trainer(
        model=tmp_path / "run", run=tmp_path / "eval", max_tokens=16, precision="float32"
    )
    trainer.evaluate(lambda task, llm: len(ask(llm, f"Describe {task['thing']}.")), tasks)
    triplets = Stored(tmp_path / "eval").triplets
    assert len(triplets) == 4
    for triplet in triplets:
        prompt = torch.tensor([triplet.prompt_ids])
        greedy = after.generate(
            prompt, attention_mask=prompt >= 0, max_new_tokens=16, do_sample=False
        )
        assert greedy[0].tolist() == triplet.prompt_ids + triplet.response_ids


def test_official_client_features_work_on_a_real_model(tmp_path):
    class Capital(pydantic.BaseModel):
        is_large: bool

    def use(task, llm):
        chat = openai.OpenAI(base_url=llm.base_url, api_key=llm.api_key).chat.completions
        common = {"model": llm.model, "messages": say("What is the capital of France?")}
        stopped = "".join(
            c.choices[0].delta.content or "" for c in chat.create(**common, stop=" is", stream=True)
        )
        assert stopped == "The capital of France"
        assert isinstance(
            chat.parse(**common, response_format=Capital).choices[0].message.parsed, Capital
        )
        forced = chat.parse(
            **common, tools=[openai.pydantic_function_tool(Capital)], tool_choice="required"
        )
        assert isinstance(
            forced.choices[0].message.tool_calls[0].function.parsed_arguments, Capital
        )
        return 1

    agl.Trainer(model=SMOL, run=tmp_path, attempts=1, precision="float32").evaluate(use, [{}])
    stored = Stored(tmp_path)
    assert stored.rollouts[0].error is None
    assert [triplet.schema is not None for triplet in stored.triplets] == [False, True, True]


def test_only_the_matching_agents_sampled_tokens_are_in_the_loss(tiny, tmp_path, trained_on):
    def team(task, llm):
        with agl.agent("planner"):
            plan = ask(llm, task["q"], temperature=0, top_p=0.1)
        with agl.agent("writer"):
            history = [*say(task["q"]), {"role": "assistant", "content": plan}, *say("tool says 9")]
            reply = post(llm, {"messages": history, "temperature": 2})[1]
        return sum(map(ord, reply["choices"][0]["message"]["content"]))

    settings = {"temperature": 0.8, "learning_rate": 1e-4, "kl_coef": 0.1, "entropy_coef": 0.01}
    fit(tiny, tmp_path, team, agent_match="^writ", **settings)
    stored = Stored(tmp_path)
    writers = [triplet for triplet in stored.triplets if triplet.agent == "writer"]
    assert [t for update in trained_on for t in update] == writers
    assert [t.policy_version for t in writers] == [0] * 12 + [1] * 12
    assert all(len(t.response_ids) <= 6 and t.temperature == 0.8 for t in writers)
    assert all(stored.metrics[step]["logprob_gap"] < 1e-4 for step in (1, 2))
    assert stored.metrics[1]["kl"] < 1e-9 < stored.metrics[2]["kl"]
    assert stored.metrics[1]["later_turns"] == 12


def test_a_pattern_that_matches_no_call_lists_the_names_seen(tiny, tmp_path):
    with pytest.raises(agl.UsageError, match=r"matches no call; names seen: planner"):
        fit(tiny, tmp_path, agl.agent("planner")(solve), agent_match="critic")


def test_every_rollout_is_trained_on_or_has_a_reason(tiny, tmp_path, trained_on):
    def uneven(task, llm):
        if task["q"] == "raise":
            raise RuntimeError("one rollout raises")
        return math.nan if task["q"] == "nan" else solve(task, llm)

    tasks = [*TASKS, {"q": "raise"}, {"q": "nan"}, {"q": "long " * 300}]
    fit(tiny, tmp_path, uneven, tasks, steps=1, group_size=7, updates_per_step=4)
    status = json.loads(run_agl("status", tmp_path, "--json").stdout)
    reasons = ("agent_error", "reward_not_finite", "context_length_exceeded")
    assert (status["step"], status["dropped"]) == (1, dict.fromkeys(reasons, 7))
    assert [len(update) for update in trained_on] == [5, 5, 5, 6]  # 21 rows do not divide by 4
    assert all(r.trained != bool(r.dropped) for r in Stored(tmp_path).rollouts)


@pytest.mark.parametrize(
    ("agent", "steps", "message"),
    [
        (
            lambda task, llm: solve(task, llm) * 0,
            9,
            r"3 steps in a row .*12 equal_rewards.*partial credit",
        ),
        (lambda task: 1, 9, r"12 no_calls.*No call reaches the model"),
        (lambda task: 1 / 0, 2, r"2 steps in a row .*12 agent_error"),
    ],
)
def test_a_run_with_nothing_to_learn_stops_with_advice(
    tiny, tmp_path, trained_on, agent, steps, message
):
    with pytest.raises(agl.AGLError, match=message):
        fit(tiny, tmp_path, agent, steps=steps, max_idle_steps=3)
    assert trained_on == []


def test_a_sampler_that_disagrees_with_the_trainer_stops_the_run(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "agl_engine_torch._sampler.scheduler.sample_tokens",
        lambda _, draws: [(int(d.uniform * 90), -0.1) for d in draws],
    )
    with pytest.raises(agl.AGLError, match="disagree"):
        fit(tiny, tmp_path)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-000000"]


def test_validation_runs_first_and_at_intervals_and_stops_early(tiny, tmp_path):
    scores = iter([0.1, 0.5, 0.4, 0.5, 0.9])

    def agent(task, llm):
        return solve(task, llm) if task else next(scores)

    result = fit(tiny, tmp_path, agent, val=[{}], steps=20, val_every=2, patience=2)
    validated = {
        s: m["val_reward"] for s, m in Stored(tmp_path).metrics.items() if "val_reward" in m
    }
    assert validated == {0: 0.1, 2: 0.5, 4: 0.4, 6: 0.5}
    assert (result.step, result.before.mean_reward, result.after.mean_reward) == (6, 0.1, 0.5)
    kept = sorted(path.name for path in (tmp_path / "checkpoints").iterdir())
    assert kept == ["step-000002", "step-000006"]  # the best and the latest


def test_a_moved_run_resumes_but_not_as_another_run(tiny, tmp_path):
    fit(tiny, tmp_path / "old", steps=1)
    run = shutil.move(tmp_path / "old", tmp_path / "new place #1?")
    for change, message in (
        ({"seed": 5}, "seed=0, not 5"),
        ({"lora_rank": 4}, "lora_rank=16, not 4"),
        ({"tasks": TASKS[:2]}, "other training data"),
    ):
        with pytest.raises(agl.UsageError, match=message):
            fit(tiny, run, **change)
    assert fit(tiny, run, steps=2, learning_rate=1e-3).step == 2
    assert fit(tiny, run, steps=2).step == 2
    assert len(Stored(run).rollouts) == 24
