"""`agl eval --baseline`."""

import random

import pytest
from harness import BANDIT, Stored, fit_bandit, post, say, vllm_reply, wants_b

import agl
from agl._cli.output import format_evaluation
from agl._reports.leaks import fingerprints, leaked
from agl._reports.scores import change

TOOL = {"type": "function", "function": {"name": "look", "parameters": {"required": ["at"]}}}


def test_it_reports_behaviour_and_the_tasks_that_were_fixed_and_broken(server):
    def model(body):
        task, new = int(body["messages"][0]["content"]), body["model"] == "new"
        arguments = '{"at": 1}' if new or task % 2 else "{}"
        call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": arguments}}
        return vllm_reply(body, str(task in ((0, 1, 2) if new else (2, 3))), [call])

    def agent(task, llm):
        for _ in range(2):
            _, reply = post(llm, {"messages": say(str(task["n"])), "tools": [TOOL]})
        return float(reply["choices"][0]["message"]["content"] == "True")

    server.script = model
    trainer = agl.Trainer(model="new", endpoint=server.url)
    result = trainer.evaluate(agent, [{"n": n} for n in range(4)], baseline="old")
    assert [[each.task["n"] for each in side] for side in (result.fixed, result.broken)] == [
        [0, 1],
        [3],
    ]
    assert (result.success_rate, result.baseline.success_rate) == (0.75, 0.5)
    assert (result.valid_tool_calls, result.baseline.valid_tool_calls) == (1, 0.5)
    assert (result.mean_turns, result.completion_tokens) == (2, 10.5) and result.latency > 0
    # Differences of 1, 1, 0 and -1: a standard error of 0.4787, and t(3) = 3.182.
    assert (result.change.low, result.change.high) == pytest.approx((-1.273, 1.773), abs=0.01)
    assert 'row 4, 1 to 0: {"n": 3}' in format_evaluation(result)


def test_tasks_that_the_model_trained_on_are_pointed_out(tiny, tmp_path, capsys):
    settings = {"model": tiny, "engine": "torch", "max_tokens": 1, "steps": 1}
    fit_bandit(wants_b, tmp_path, val=[{"id": 2}, {"id": 7}], **settings)
    assert "1 of the 2" in capsys.readouterr().err
    trainer = agl.Trainer(model=tmp_path / "run", max_tokens=1)
    assert trainer.evaluate(wants_b, [{"id": 8}, {"id": 1}]).leaked == [2]
    assert "1 of the 2" in capsys.readouterr().err


@pytest.mark.slow
def test_against_itself_a_sampled_model_is_no_different_95_times_in_100(tmp_path):
    trainer = agl.Trainer(
        model="m", engine=BANDIT, val_temperature=1, run=tmp_path / "r", adapters=[]
    )
    trainer.evaluate(wants_b, [{"id": n} for n in range(2000)], baseline="m")
    rollouts = Stored(tmp_path / "r").rollouts
    rewards = [rollout.reward for rollout in rollouts]
    changes = [
        change(rewards[n : n + 20], rewards[2000 + n : 2020 + n]) for n in range(0, 2000, 20)
    ]
    print(covered := sum(each.low <= 0 <= each.high for each in changes))
    assert 89 <= covered < 100


@pytest.mark.parametrize("tasks", [20, 100])
def test_the_interval_keeps_its_promise_on_tasks_of_mixed_difficulty(tasks):
    draws = random.Random(0)

    def is_covered():
        chances = [draws.betavariate(0.5, 0.5) for _ in range(tasks)]
        before, after = ([float(draws.random() < p) for p in chances] for _ in range(2))
        return (found := change(before, after)).low <= 0 <= found.high

    print(share := sum(is_covered() for _ in range(2000)) / 2000)
    assert 0.935 < share < 0.965


def test_copies_of_a_task_do_not_narrow_the_interval():
    before, after = [0, 0, 0, 1, 1, 1, 0, 0, 0, 0], [1, 1, 1, 1, 1, 0, 0, 0, 0, 0]
    once, repeated = change(before, after), change(before * 32, after * 32, [*range(10)] * 32)
    assert vars(repeated) == pytest.approx(vars(once)) and once.low < 0


@pytest.mark.parametrize(
    "label",
    [
        lambda split, n: {"question_id": n},
        lambda split, n: {"extra_info": {"split": split, "index": n}},
        lambda split, n: {"__index_level_0__": n, "Unnamed: 0": n},
        lambda split, n: {"ticketId": n} if split == "train" else {"Row Number": n},
        lambda split, n: {"gsm_id": f"{split}-{n}"},
    ],
)
def test_a_held_out_task_is_found_under_another_label_and_as_text(label):
    train = [{"q": f"{n} + 1?", "answer": n + 1, **label("train", n)} for n in range(4)]
    val = [{"Q": f"{n} + 1? ", "answer": str(n + 1), **label("test", n + 50)} for n in (9, 3, 0)]
    assert leaked(val, set().union(*fingerprints(train))) == [2, 3]


def test_an_id_that_is_all_that_tells_tasks_apart_is_no_label():
    tasks = [{"q": f"Look {n % 2}.", "customer_id": n} for n in range(8)]
    assert leaked(tasks[3:], set().union(*fingerprints(tasks[:4]))) == [1]
