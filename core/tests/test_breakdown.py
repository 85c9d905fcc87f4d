"""`--by`, `--samples`, the constant answer, and the gain of the best of several checkpoints."""

import json
import random

import pytest
from harness import BANDIT, agent_file, fit_bandit, run_agl, summary, wants_b, write_jsonl

import agl
from agl._reports.breakdown import constant_answer
from agl._reports.scores import _student, change


def evaluated(folder, tasks, *flags):
    agent = agent_file(folder, 'def solve(task, llm): return float(ask(llm, "?") in task["any"])')
    data = write_jsonl(folder / "tasks.jsonl", tasks)
    sets = ["--set", f"engine={BANDIT}", "--set", "adapters=[]", "--run", folder / "run"]
    return run_agl("eval", agent, "--data", data, "--model", "bandit", *sets, *flags)


def test_by_scores_each_value_and_takes_it_as_one_unit(tmp_path):
    tasks = [{"n": n, "db": n % 3, "any": "abcd" * (n % 3 > 0)} for n in range(30)]
    found = json.loads(evaluated(tmp_path, tasks, "--by", "db", "--json").stdout)
    assert {k: (v["tasks"], v["after"]) for k, v in found["by"].items()} == {
        "0": (10, 0),
        "1": (10, 1),
        "2": (10, 1),
    }
    # The three means, 0, 1 and 1, have a standard error of 1/3.
    assert found["interval"] == pytest.approx([2 / 3 - 4.303 / 3, 2 / 3 + 4.303 / 3], abs=1e-3)
    assert summary(tmp_path / "run")["evaluations"][0]["by"] == found["by"]
    wrong = evaluated(tmp_path, tasks, "--by", "DB_")
    assert wrong.returncode == 2 and "row 1" in wrong.stderr and "db" in wrong.stderr


def test_by_in_training(tmp_path):
    val = [{"n": n, "wanted": "bc"[n % 2]} for n in range(12)]
    result = fit_bandit(wants_b, tmp_path, val=val, steps=5, by="wanted").result
    assert result.change.pairs == 2 and result.by["b"].after > result.by["b"].before
    with pytest.raises(agl.UsageError, match="pass --val"):
        fit_bandit(wants_b, tmp_path / "other", by="id")


def test_samples_give_pass_at_k_and_pass_to_the_k(tmp_path):
    tasks = [{"n": n, "any": own} for n, own in enumerate(["abcd", "ab", "ab", ""])]
    done = evaluated(tmp_path, tasks, "--samples", "16", "--baseline", "other")
    assert "on 64 rollouts of 4 tasks" in done.stdout
    assert "pass@16" in done.stdout and "75.0% (baseline 75.0%)" in done.stdout
    assert "pass^16" in done.stdout and "25.0% (baseline 25.0%)" in done.stdout
    assert "row 1," not in done.stdout and "row 4," not in done.stdout
    (stored,) = summary(tmp_path / "run")["evaluations"]
    assert stored["score"]["tasks"] == stored["change"]["pairs"] == 4
    assert evaluated(tmp_path, tasks, "--samples", "0").returncode == 2


def test_the_constant_answer():
    answers = ["Yes", "yes ", "No", None, "YES"]
    found = constant_answer([{"question": "?", "Ground Truth": each} for each in answers])
    assert (found.column, found.answer, found.share) == ("Ground Truth", "Yes", 0.6)
    assert constant_answer([{"label": 0}, {"label": 0}, {"label": [1]}]).answer == "0"
    assert constant_answer([{"question": "?"}]) is constant_answer([{"answer": ""}]) is None


@pytest.mark.parametrize(
    ("share", "degrees", "tabled"),
    [
        (0.975, 1, 12.706),
        (0.975, 2, 4.303),
        (0.975, 3, 3.182),
        (0.995, 3, 5.841),
        (0.995, 30, 2.75),
    ],
)
def test_students_quantiles(share, degrees, tabled):
    assert _student(share, degrees) == pytest.approx(tabled, rel=0.01)


def test_the_best_of_ten_checkpoints_that_learned_nothing_seldom_shows_a_gain():
    draws, shown = random.Random(0), {1: 0, 10: 0}
    for _ in range(400):
        first, *others = ([draws.random() for _ in range(30)] for _ in range(11))
        for best_of in shown:
            shown[best_of] += change(first, max(others, key=sum), best_of=best_of).low > 0
    assert shown[10] <= 0.04 * 400 < shown[1] / 2
