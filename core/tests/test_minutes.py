"""`--minutes`: the run plans its steps and validations, and ends on time."""

import contextlib
import json
from types import SimpleNamespace

import pytest
from harness import BANDIT, ask, fit_bandit, post, say, wants_b

import agl
from agl._training import held_out
from agl._training.time_budget import TimeBudget
from agl_conformance._suites.bandit import Bandit, BanditLearner


@pytest.fixture
def clock(monkeypatch):
    """Time passes only in the model: 0.1 s for a reply, and 10 s for a gradient step."""
    now = SimpleNamespace(seconds=0.0)
    fake = SimpleNamespace(monotonic=lambda: now.seconds)
    for module in ("trainer", "run", "time_budget"):
        monkeypatch.setattr(f"agl._training.{module}.time", fake)

    def slowed(kind, name, seconds):
        real = getattr(kind, name)

        async def slow(*args, **named):
            now.seconds += seconds
            return await real(*args, **named)

        monkeypatch.setattr(kind, name, slow)

    slowed(Bandit, "complete", 0.1)
    slowed(BanditLearner, "step", 10)
    return now


def noisy(task, llm):
    return float(hash((ask(llm, "Pick."), task["n"])) % 7)


def timed(folder, tasks, val=None, **settings):
    usual = {"steps": None, "tasks_per_step": 2, "group_size": 4, "refill": 1, "adapters": []}
    rows = [[{"n": n} for n in own] if own else None for own in (tasks, val)]
    return fit_bandit(noisy, folder, *rows, **usual | settings)


def test_it_ends_on_time_and_a_repeat_goes_on_only_with_more_minutes(tmp_path, clock):
    given = (tmp_path, range(8), range(8, 28))
    first = timed(*given, minutes=2, val_every=4)
    assert 100 < clock.seconds <= 120 and first.result.after
    validated = [step for step, own in first.metrics.items() if "val_reward" in own]
    assert validated == [0, 4, 8, first.result.step]
    assert timed(*given, minutes=2).result.step == first.result.step
    assert timed(*given, minutes=2.5).result.step > first.result.step
    assert 130 < clock.seconds <= 150


def test_one_slow_step_does_not_end_it_early(tmp_path, clock, monkeypatch):
    real, delays = BanditLearner.step, [50]

    async def slow_at_first(*args, **named):
        clock.seconds += delays.pop() if delays else 0
        return await real(*args, **named)

    monkeypatch.setattr(BanditLearner, "step", slow_at_first)
    timed(tmp_path, range(8), minutes=2.6)
    assert 140 < clock.seconds <= 156


@pytest.mark.parametrize(("tokens", "steps"), [(100, 28), (200, 16), (50, 34), (1, 35)])
def test_the_last_validation_is_planned_by_how_long_the_replies_have_become(tokens, steps, clock):
    history = {0: {"val_seconds": 100, "elapsed_seconds": 195}}
    for step, length in enumerate([100] * 3 + [tokens] * 3, 1):
        history[step] = {"step_seconds": 10, "rollouts": 8, "response_tokens": 8 * length}
    assert TimeBudget(10, clock.seconds, history).steps_that_fit() == steps


@pytest.mark.parametrize(("given", "groups"), [({}, 2), ({"tasks_per_step": 8}, 8)])
def test_a_short_run_takes_small_steps_unless_their_size_is_given(tmp_path, given, groups):
    metrics = fit_bandit(
        lambda task, llm: float(hash(llm.api_key + ask(llm, "Pick.")) % 999),
        tmp_path,
        [{"n": n} for n in range(40)],
        **{"minutes": 60, "group_size": 4} | given,
    ).metrics
    trained = [metrics[step]["trained"] for step in (1, 2)]
    assert trained == [4 * groups, 4 * 8]


@pytest.mark.parametrize(
    ("settings", "result", "grows", "answered"),
    [
        ({"minutes": 9}, "no", True, 5),
        ({"minutes": 9}, "no {}", True, 7),
        ({"minutes": 9}, "no", False, 7),
        ({"minutes": 9, "max_calls": 100}, "no", True, 7),
        ({}, "no", True, 7),
    ],
    ids=["stuck", "new results", "other samples", "max_calls is given", "no minutes"],
)
def test_a_rollout_that_is_stuck_on_a_tool_call_ends(tmp_path, settings, result, grows, answered):
    counts = set()

    def repeats(task, llm):
        messages, statuses = say("Go."), []
        for n in range(7):
            statuses.append(post(llm, {"messages": messages})[0])
            call = {"id": f"c{n}", "type": "function", "function": {"name": "f", "arguments": "{}"}}
            messages = (messages if grows else messages[:1]) + [
                {"role": "assistant", "tool_calls": [call]},
                {"role": "tool", "tool_call_id": f"c{n}", "content": result.format(n)},
            ]
        counts.add(statuses.count(200))
        return 0.0

    tasks = [{"n": 0}]
    with contextlib.suppress(agl.AGLError):  # if all were stuck, it has nothing to learn from
        fit_bandit(repeats, tmp_path, tasks, steps=1, group_size=2, **settings)
    assert counts == {answered}


def test_steps_still_bound_it(tmp_path, clock):
    assert timed(tmp_path, range(8), minutes=60, steps=2).result.step == 2


def test_a_validation_that_would_take_too_long_takes_the_same_few_tasks(tmp_path, clock):
    stored = timed(tmp_path, range(8), range(8, 2008), minutes=1, val_every=1)
    passes = {}
    for each in stored.rollouts:
        if each.mode == "val":
            passes.setdefault(each.step, set()).add(each.task["n"])
    first, last = passes.values()
    assert first == last and 70 < len(first) <= 90 and max(first) > 1000
    assert clock.seconds <= 60 and stored.result.change.pairs == len(first)
    assert f"takes {len(first)} of the 2000" in (tmp_path / "run/run.log").read_text()


def test_it_holds_tasks_out_and_resumes_with_them(tmp_path, clock):
    stored = timed(tmp_path, range(100), minutes=9, steps=1)
    kept = [json.loads(line) for line in stored.result.held_out.read_text().splitlines()]
    assert len(kept) == stored.result.before.tasks == 20
    assert "20 tasks are held out" in (tmp_path / "run/run.log").read_text()
    stored = timed(tmp_path, range(100), steps=2, tasks_per_step=80, group_size=2)
    trained = [each.task for each in stored.rollouts if each.mode == "train"]
    assert len({task["n"] for task in trained}) == 80 and not any(t in kept for t in trained)


def test_few_tasks_all_train(tmp_path, clock):
    result = timed(tmp_path, range(99), minutes=9, steps=1).result
    assert result.held_out is result.before is None


def test_copies_and_values_of_a_column_stay_on_one_side():
    tasks = [{"id": n, "q": f"q{n % 50}", "db": n % 10} for n in range(200)]
    for by, column in ((None, "q"), ("db", "db")):
        train, val = ({task[column] for task in side} for side in held_out.split(tasks, 0, by))
        assert val and len(train) == 4 * len(val) and not train & val


@pytest.mark.parametrize(("algorithm", "share"), [("grpo", 1 / 3), ("sft", 1)])
def test_the_supervised_stage_keeps_its_share(tmp_path, clock, algorithm, share):
    tasks = [{"n": n, "right": "b"} for n in range(4)]
    settings = {"algorithm": algorithm, "reference": "right", "steps": None, "group_size": 2}
    metrics = fit_bandit(wants_b, tmp_path, tasks, minutes=1.1, **settings).metrics
    imitating = sum("reference_loss" in own for own in metrics.values())
    assert imitating == pytest.approx(share * max(metrics), abs=0.7 if share == 1 else 2)


def test_an_algorithm_with_fixed_steps_refuses_it(tmp_path):
    trainer = agl.Trainer(algorithm="select", model="a", engine=BANDIT, minutes=1, run=tmp_path)
    with pytest.raises(agl.UsageError, match="leave out --minutes"):
        trainer.fit(wants_b, [{}])
