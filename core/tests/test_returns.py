"""Rewards add up: each counts once, and neither looping nor padding pays."""

import pytest
from harness import ask, evaluate, fit_bandit, played, post, say
from hypothesis import given
from hypothesis import strategies as st

import agl
from agl.plugin import GroupOptions, ScoredGroup, return_of

OPTIONS = GroupOptions()
numbers = st.integers(-80, 80).map(lambda n: n / 8)
stories = st.lists(st.sampled_from(["a", "b"]) | st.tuples(numbers, st.sampled_from([None, "a"])))


def totals(*group):
    return [each.total for each in ScoredGroup(group, lambda call: True, OPTIONS).rollouts]


@given(numbers, stories, st.integers(0, 9), st.integers(1, 3))
def test_a_reward_counts_once_however_many_calls_and_choices(outcome, story, padding, choices):
    wanted = outcome + sum(event[0] for event in story if isinstance(event, tuple))
    trajectory = played(outcome, [*story, "b", *["a"] * padding], choices=choices)
    assert totals(trajectory) == [return_of(trajectory.rollout)] == [wanted]


@given(st.lists(st.tuples(numbers, stories), min_size=1, max_size=4), stories)
def test_a_looper_ranks_below_all_that_finished_whatever_it_collected(finished, story):
    group = [played(outcome, ["a", *own]) for outcome, own in finished] + [
        played("call_limit_exceeded", ["a", *story])
    ]
    for side in [
        ScoredGroup(group, lambda call: True, OPTIONS).rollouts,
        *ScoredGroup(group, lambda c: True, OPTIONS).subgroups,
    ]:
        for looper in (each for each in side if not each.finished):
            assert all(looper.total < each.total for each in side if each.finished)


def test_the_numbers_in_the_manual():
    cost = ["a", (-0.1, None)]
    assert totals(played(1.0, cost), played(1.0, cost * 10)) == [0.9, 0.0]
    assert totals(played(0.0, ["a", (-1, None)]), played(0.0, ["a", (-1, None), *"a" * 9])) == [
        -1,
        -1,
    ]
    assert totals(played(0.0, [*"wwwww", (1, "w")])) == [1]
    assert totals(played(1.0, "a"), played("call_limit_exceeded", "aaa")) == [1, 0]
    assert totals(played(1.0, "a"), played(0.0, "a"), played("call_limit_exceeded", "aaa")) == [
        1,
        0,
        -1,
    ]


def test_players_whose_rewards_cancel_are_each_compared_with_themselves():
    group = [played(0.0, ["a", "b", "a", (won, "a"), (-won, "b")]) for won in (1, -1)]
    found = ScoredGroup(group, lambda call: True, OPTIONS).subgroups
    assert [[(len(s.calls), s.total) for s in side] for side in found] == [
        [(2, 1), (2, -1)],
        [(1, -1), (1, 1)],
    ]


def test_a_step_reward_after_an_untrained_call_counts_in_training_as_in_a_score():
    group = [played(0.0, ["a", "b", (reward, None)]) for reward in (1, 0)]
    (side,) = ScoredGroup(group, lambda call: call.agent == "a", OPTIONS).subgroups
    assert [each.total for each in side] == [return_of(each.rollout) for each in group] == [1, 0]


def loops_unless_solved(task, llm):
    ask(llm, "once")
    while task["n"]:
        ask(llm, "again")
    return 1.0


@pytest.mark.parametrize(("setting", "score"), [("lowest", 0.1), (-1, -0.8), ("drop", 1.0)])
def test_loopers_count_against_an_evaluation(server, tmp_path, setting, score):
    tasks = [{"n": n} for n in range(10)]
    stored = evaluate(
        loops_unless_solved, server, tmp_path, tasks, max_calls=2, exhausted_reward=setting
    )
    assert (stored.result.succeeded, stored.result.mean_reward) == (1, pytest.approx(score))


def test_validation_counts_step_rewards_loopers_and_crashes(tmp_path):
    def solve(task, llm):
        letter = ask(llm, "Pick a letter.")
        if "n" not in task:
            return float(letter == "b")
        agl.emit_reward(0.5)
        return loops_unless_solved(task, llm) if task["n"] < 3 else 1 / 0

    val = [{"n": n} for n in range(5)]
    stored = fit_bandit(solve, tmp_path, val=val, steps=1, max_calls=2, attempts=1)
    assert stored.result.after.mean_reward == stored.metrics[1]["val_reward"] == 1.5 / 5


@pytest.mark.parametrize(
    "settings",
    [{"algorithm": name} for name in ("grpo", "dpo", "sft")]
    + [{"algorithm": "sft", "min_reward": -9}],
)
def test_successes_among_loopers_train_and_no_looper_is_imitated(tmp_path, settings):
    def solve(task, llm):
        return loops_unless_solved({"n": ask(llm, "Pick a letter.") != "b"}, llm)

    rollouts = fit_bandit(solve, tmp_path, steps=1, max_calls=2, **settings).rollouts
    credit = [
        (r.exhausted, a > 0) for r in rollouts for a in r.notes.get("advantages", {}).values()
    ]
    assert set(credit) - {(True, False)} == {(False, True)}
    assert ((True, False) in credit) == (settings["algorithm"] != "sft")


def test_rewards_that_would_go_astray_are_named(tmp_path):
    def solve(task, llm):
        with agl.agent("writer"):
            letter = ask(llm, "Pick a letter.")
        post(llm, {"messages": say("Check it.")}, {"AGL-Agent": "checker"})
        agl.emit_reward(1, agent="checker")
        agl.emit_reward(1, agent="writr")
        return float(letter == "b")

    fit_bandit(solve, tmp_path, steps=1, agent_match="writer")
    log = (tmp_path / "run/run.log").read_text()
    assert "The agents that called: checker, writer" in log
    assert "The calls of checker are not trained" in log
