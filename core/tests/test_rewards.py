"""Rewards that are blended from parts, and budgets."""

import json
import re
import types

import pytest
import services
import torch
import transformers
from harness import ask, evaluate, fit_bandit, picture, post, say, showing, vllm_reply, wants_b

import agl

RULES = """
def is_c(task, messages):
    return messages[-1]["content"] == "c"

def fragile(task, messages):
    return 1 / task["id"]
"""


@pytest.fixture
def rules(tmp_path):
    (tmp_path / "rules.py").write_text(RULES)
    return tmp_path / "rules.py"


def letter(trajectory):
    return trajectory.conversation()[-1]["content"]


def test_each_part_is_weighted_stored_and_reported(rules, tmp_path):
    parts = [{"use": "agent", "weight": 0.5}, {"use": f"{rules}:is_c", "weight": 2}]
    stored = fit_bandit(wants_b, tmp_path, rewards=parts, steps=4)
    for each in stored.trajectories:
        assert each.rollout.earnings.parts == {
            "agent": letter(each) == "b",
            "is_c": letter(each) == "c",
        }
        assert each.triplets[0].reward == {"b": 0.5, "c": 2}.get(letter(each), 0)
    assert stored.metrics[4]["reward/is_c"] > stored.metrics[1]["reward/is_c"]


def test_a_group_that_a_rule_fails_on_is_left_out(rules, tmp_path):
    stored = fit_bandit(wants_b, tmp_path, rewards=[{"use": "agent"}, {"use": f"{rules}:fragile"}])
    assert {r.task["id"] for r in stored.rollouts if r.dropped == "reward_failed"} == {0}
    assert {r.task["id"] for r in stored.rollouts if r.trained} == {1, 2, 3}


def test_a_judge_ranks_each_group_and_never_the_validation(server, tmp_path):
    def judge(body):
        said = re.findall(r'"assistant", "content": "(.)"', body["messages"][-1]["content"])
        return vllm_reply(body, json.dumps({"scores": [10 * (each == "d") for each in said]}))

    server.script = judge
    parts = [
        {"use": "agent"},
        {"use": "judge", "model": "wise", "endpoint": server.url, "rubric": "Prefer d."},
    ]
    stored = fit_bandit(wants_b, tmp_path, val=[{"id": 9}], rewards=parts)
    for each in stored.trajectories:
        wanted = None if each.rollout.mode == "val" else letter(each) == "d"
        assert each.rollout.earnings.parts.get("judge") == wanted
    assert len(server.bodies) == 8 and "Prefer d." in server.bodies[0]["messages"][0]["content"]


def test_a_judge_is_shown_each_image_once(server, tmp_path):
    server.script = lambda body: vllm_reply(body, json.dumps({"scores": [0, 10]}))
    parts = [{"use": "agent"}, {"use": "judge", "model": "wise", "endpoint": server.url}]

    def agent(task, llm):
        return len(ask(llm, showing(picture())))

    fit_bandit(agent, tmp_path, [{}], rewards=parts, steps=1, group_size=2)
    label, image, attempts = server.bodies[0]["messages"][-1]["content"]
    assert (label["text"], image) == ("Image 1:", showing(picture())[0])
    assert attempts["text"].count('{"image": 1}') == 2 and "base64" not in attempts["text"]


def test_a_reward_model_scores_the_conversation(tiny, server, tmp_path):
    scorer = transformers.AutoModelForSequenceClassification.from_pretrained(tiny, num_labels=1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
    for part in (scorer, tokenizer):
        part.save_pretrained(tmp_path / "scorer")

    def agent(task, llm):
        return len(ask(llm, "Hi"))

    parts = [{"use": "model", "model": str(tmp_path / "scorer")}]
    stored = evaluate(agent, server, tmp_path, rewards=parts)
    inputs = tokenizer.apply_chat_template(
        stored.trajectories[0].conversation(), return_tensors="pt"
    )
    with torch.no_grad():
        assert stored.result.mean_reward == pytest.approx(scorer(**inputs).logits.item(), abs=0.02)
    with pytest.raises(agl.UsageError, match=r"lacks 1 weights"):  # its head would be random
        evaluate(agent, server, tmp_path / "again", rewards=[{"use": "model", "model": tiny}])


def test_people_score_a_sample_through_the_api_and_the_run_does_not_wait(tmp_path):
    with services.agl_server(tmp_path, token="s3cret") as server:
        store = {"store": f"sqlite:///{tmp_path}/server.db"}
        store["rewards"] = [{"use": "agent"}, {"use": "human", "share": 0.5, "weight": 3}]
        held = [
            r
            for r in fit_bandit(wants_b, tmp_path, **store).rollouts
            if r.dropped == "awaiting_review"
        ]
        assert 0 < len(held) < 64

        api = types.SimpleNamespace(base_url=server.url, api_key="s3cret")
        assert post(api, None, path="/reviews")[1]["waiting"] == len(held)
        for score in (2, "1", None):
            assert post(api, {"rollout": held[0].id, "score": score}, path="/reviews")[0] == 400
        stranger = types.SimpleNamespace(base_url=server.url, api_key="guess")
        assert post(stranger, {"rollout": held[0].id, "score": 1}, path="/reviews")[0] == 401
        scores = {rollout.id: n % 2 for n, rollout in enumerate(held)}
        for id, score in scores.items():
            assert post(api, {"rollout": id, "score": score}, path="/reviews")[0] == 200

        for rollout in fit_bandit(wants_b, tmp_path, steps=3, **store).rollouts:
            if rollout.id in scores:
                assert (rollout.trained, rollout.notes["trained_at"]) == (True, 3)
                assert rollout.earnings.weighted_parts == rollout.reward + 3 * scores[rollout.id]
        assert post(api, {"rollout": held[0].id, "score": 1}, path="/reviews")[0] == 409


def test_a_run_stops_at_its_token_budget_and_goes_on_when_that_is_raised(tmp_path):
    with pytest.raises(agl.AGLError, match="token_budget of 2500"):
        fit_bandit(wants_b, tmp_path, steps=4, token_budget=2500)
    assert fit_bandit(wants_b, tmp_path, steps=4, token_budget=10**6).metrics[4]["tokens"] > 6000


@pytest.mark.parametrize(
    "edit",
    [
        lambda history: history[-2:],
        lambda history: [{"role": "system", "content": f"Turn {len(history)}"}, *history],
        lambda history: [m | {"content": m["content"].upper()[:8]} for m in history],
        lambda history: history[:1] + history[-2:] * (len(history) > 1),
    ],
)
def test_a_rule_sees_each_reply_once_however_the_history_was_edited(server, tmp_path, edit):
    def agent(task, llm):
        history = []
        for turn in range(4):
            history += say(f"question {turn}")
            history.append(post(llm, {"messages": edit(history)})[1]["choices"][0]["message"])
        return 1

    server.script = lambda body: vllm_reply(body, f"reply number {len(server.bodies)}")
    (trajectory,) = evaluate(agent, server, tmp_path).trajectories
    replies = [m["content"] for m in trajectory.conversation() if m["role"] == "assistant"]
    assert replies == [f"reply number {n}" for n in (1, 2, 3, 4)]
