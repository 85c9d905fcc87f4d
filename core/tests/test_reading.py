"""One reading of a run: its state, its best checkpoint, and each of its evaluations."""

import itertools
import os
import signal
import subprocess
import time
from unittest import mock

import filelock
import pytest
from harness import (
    AGL,
    BANDIT,
    Stored,
    agent_file,
    ask,
    fit_bandit,
    summary,
    wait_until,
    wants_b,
    write_jsonl,
)

import agl
from agl._cli import output
from agl._storage.lineage import resolve_model
from agl._storage.run_folder import RunFolder

VAL = [{"held_out": n} for n in range(6)]


def scripted_validations(*passes):
    """An agent whose nth validation gives the nth list of rewards. None is a crash."""
    calls = itertools.count()

    def solve(task, llm):
        letter = ask(llm, "Pick a letter.")
        if "held_out" not in task:
            return float(letter == "b")
        return float(passes[next(calls) // len(VAL)][task["held_out"]])

    return solve


def test_with_negative_rewards_the_checkpoint_that_fails_least_is_best(tmp_path):
    agent = scripted_validations(*([-1] * n + [None] * (6 - n) for n in (0, 2, 3, 5)))
    stored = fit_bandit(agent, tmp_path, val=VAL, steps=3, val_every=1, patience=1)
    assert (stored.result.step, stored.result.best_step) == (3, 3)
    assert [m["val_reward"] for m in stored.metrics.values()] == [-1] * 4
    assert "no better" not in output.format_training(stored.result, [])


def test_a_lower_floor_applies_to_every_validation_and_may_change_the_best(tmp_path):
    passes = [0] * 6, [1] * 4 + [None] * 2, [0.5] * 6, [0] * 6, [-3] + [0] * 5
    stored = fit_bandit(scripted_validations(*passes), tmp_path, val=VAL, steps=4, val_every=1)
    assert stored.metrics[1]["val_reward"] == pytest.approx((4 - 2 * 3) / 6)
    assert stored.result.best_step == summary(tmp_path / "run")["best_step"] == 2
    assert resolve_model(f"{tmp_path}/run@best").endswith("step-000002")


def test_each_evaluation_in_a_training_run_s_folder_is_a_record_of_its_own(tmp_path):
    trained = fit_bandit(wants_b, tmp_path, val=VAL, steps=1).result
    trainer = agl.Trainer(model="new", engine=BANDIT, run=tmp_path / "run", adapters=[])

    def solve(task, llm):
        return task["worth"] * (len(ask(llm, "Pick.")) if llm.model == "new" else 0.5)

    first = trainer.evaluate(solve, write_jsonl(tmp_path / "a.jsonl", [{"worth": 1}] * 8))
    second = trainer.evaluate(solve, [{"worth": 2}, {"worth": 4}], baseline="old")
    read = summary(tmp_path / "run")
    assert read["after"]["mean_reward"] == trained.after.mean_reward
    assert [
        (each["model"], each["baseline"], each["data"], each["score"]["mean_reward"])
        for each in read["evaluations"]
    ] == [("new", None, f"{tmp_path}/a.jsonl", 1), ("new", "old", None, 3)]
    assert (first.mean_reward, read["evaluations"][1]["change"]) == (1, vars(second.change))
    assert "1.500 on 2 tasks, by old" in output.format_status(read)
    assert fit_bandit(wants_b, tmp_path, val=VAL, steps=2).result.step == 2


def test_the_status_tells_what_became_of_the_tasks_and_how_far_the_last_step_went(tmp_path):
    agent = scripted_validations([0, 0, 1, 1, 1, 0], [1, 1, 1, 0, None, 0.5])
    last = fit_bandit(agent, tmp_path, val=VAL, steps=1).metrics[1]
    text = output.format_status(read := summary(tmp_path / "run"))
    assert "3 fixed, 2 broken, 1 newly failing, 3 still wrong" in text
    assert f"step 1 moved {last['step_kl']:.2g} nats a token" in text
    # Six rewards with a mean of 0.5 and a variance of 0.3. Student's quantile is 2.571.
    room, first = 2.571 * (0.3 / 6) ** 0.5, read["validation_intervals"][0]
    assert first == pytest.approx({"step": 0, "low": 0.5 - room, "high": 0.5 + room}, abs=1e-3)


@pytest.mark.parametrize(
    ("ending", "state"), [(signal.SIGINT, "stopped"), (signal.SIGKILL, "dead")]
)
def test_a_run_says_how_it_ended_and_what_is_unfinished_has_not_failed(tmp_path, ending, state):
    agent = agent_file(tmp_path, "def solve(task):\n    time.sleep(99 * task['n'])\n    return 1")
    data, run = write_jsonl(tmp_path / "t.jsonl", [{"n": n} for n in range(3)]), tmp_path / "run"
    command = [*AGL, "eval", agent, "--data", data, "--model", "m", "--run", run]
    with subprocess.Popen(
        [*command, "--set", "engine=scripted", "--set", "adapters=[]"]
    ) as process:
        try:
            wait_until(lambda: (run / "runner.log").exists() or (run / "run.log").exists())
            wait_until(lambda: summary(run)["rollouts"]["succeeded"])
            live = summary(run)
        finally:
            os.kill(process.pid, ending)
    ended = summary(run)
    assert (live["state"], live["since"], live["dropped"]) == ("running", None, {})
    assert (ended["state"], ended["dropped"]) == (state, {"interrupted": 2})
    assert ended["since"].startswith(time.strftime("%Y-"))
    for read, own in ((live, "running"), (ended, state)):
        (each,) = read["evaluations"]
        found = [each["score"][name] for name in ("mean_reward", "failed", "unfinished")]
        assert (each["state"], found) == (own, [1, 0, 2])


def test_another_reader_does_not_make_an_ended_run_look_alive(tmp_path):
    agl.Trainer(model="m", engine="scripted", run=tmp_path, adapters=[]).evaluate(
        lambda task: 1, [{}]
    )
    (lock := filelock.FileLock(tmp_path / "run.lock", thread_local=False)).acquire()
    folder = RunFolder(tmp_path)
    assert folder.is_in_use
    with mock.patch("time.sleep", side_effect=lambda _: lock.release()):  # it lets go as we wait
        assert not folder.is_in_use


def test_a_stop_keeps_every_finished_step_and_resuming_validates_it(tmp_path):
    def fit(name, **settings):
        return fit_bandit(wants_b, tmp_path / name, val=VAL, steps=4, save_every=9, **settings)

    whole = fit("whole")
    tokens = {step: metrics["tokens"] for step, metrics in whole.metrics.items()}
    for name, budget, kept in (("in-step", tokens[2] + 1, 2), ("in-validation", tokens[4] - 99, 4)):
        with pytest.raises(agl.AGLError, match="token_budget"):
            fit(name, token_budget=budget, concurrency=1)
        read = summary(tmp_path / name / "run")
        assert (read["state"], read["step"]) == ("stopped", kept)
        assert read["checkpoints"][-1].endswith(f"{kept}") and "token_budget" in read["error"]
        resumed = fit(name, token_budget=None)
        weights = [
            tmp_path / each / "run/checkpoints/step-000004/bandit.json" for each in (name, "whole")
        ]
        assert weights[0].read_text() == weights[1].read_text()
        assert resumed.result.after == whole.result.after
        assert summary(tmp_path / name / "run")["state"] == "finished"


def test_a_run_s_model_is_prompted_as_it_was_trained(server, tmp_path):
    def solve(task, llm, prompt=agl.PromptTemplate("Say {id}.")):  # noqa: B008
        return len(ask(llm, prompt.format(**task)))

    tasks, given = [{"id": n} for n in range(3)], {"endpoint": server.url, "adapters": []}
    trained = {"chat_template_kwargs": {"enable_thinking": False}, "max_tokens": 7}
    run = tmp_path / "run"
    agl.Trainer(model="m", algorithm="apo", steps=1, run=run, **given, **trained).fit(solve, tasks)
    server.bodies.clear()
    agl.Trainer(model=run, run=tmp_path / "eval", **given).evaluate(solve, tasks, baseline="m")
    assert [{name: body[name] for name in trained} for body in server.bodies] == [trained] * 6
    agl.Trainer(model=run, max_tokens=2, **given).evaluate(solve, tasks)
    assert server.bodies[-1]["max_tokens"] == 2
    assert len(Stored(tmp_path / "eval").rollouts) == 6
