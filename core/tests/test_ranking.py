"""Training, validation and the choice of a checkpoint rank rollouts alike, and no failure pays."""

import dataclasses
import random
from statistics import fmean

import numpy
import pytest
from harness import played
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from agl._contracts.options import ScoreOptions
from agl._reports.scores import standings, validation_metrics
from agl.plugin import ScoredGroup, Standing, are_equal, return_of

OPTIONS = ScoreOptions()
POLICYS = ("agent_error", "timeout", "process_died", "call_limit_exceeded")
OTHERS = ("engine_error", "runner_lost", "reward_not_finite")
numbers = st.integers(-80, 80).map(lambda n: n / 8)
stories = st.lists(st.just("a") | st.tuples(numbers, st.sampled_from([None, "a"])), max_size=5)
endings = numbers | st.sampled_from(POLICYS + OTHERS)
passes = st.lists(st.tuples(endings, stories), min_size=2, max_size=6)
FLOOR = -100.0  # below any return that can be drawn


def group_of(drawn):
    return [played(ending, ["a", *story], n) for n, (ending, story) in enumerate(drawn)]


def trained(group):
    return {each.id: each.total for each in ScoredGroup(group, lambda call: True, OPTIONS).rollouts}


def validated(group, floor=FLOOR):
    return validation_metrics([each.rollout for each in group], OPTIONS, floor)


def standing(group, floor=FLOOR):
    return standings({0: validated(group, floor)})[0]


@seed(0)
@settings(max_examples=300, deadline=None)
@given(passes)
def test_training_validation_and_the_choice_of_checkpoint_rank_alike(drawn):
    group = group_of(drawn)
    totals = trained(group)
    floor = min([0.0, *(r for each in group if (r := return_of(each.rollout)) is not None)])
    for each, (ending, _) in zip(group, drawn, strict=True):
        assert bool(validated([each])) == (ending not in OTHERS)
        if any(isinstance(other, float) for other, _ in drawn):
            assert (each.rollout.id in totals) == (ending not in OTHERS)
    counted = [each for each in group if each.rollout.id in totals]
    for first in counted:
        for second in counted:
            is_lower = totals[first.rollout.id] < totals[second.rollout.id]
            assert is_lower == (standing([first], floor) < standing([second], floor))
            scores = [validated([each])["val_reward"] for each in (first, second)]
            assert is_lower == (scores[0] < scores[1])
            tuned = Standing.of_each([[return_of(each.rollout)] for each in (first, second)])
            assert is_lower == (tuned[0] < tuned[1])


@seed(0)
@settings(max_examples=300, deadline=None)
@given(passes, numbers, stories, st.sampled_from(POLICYS + OTHERS))
def test_turning_a_finished_rollout_into_a_failed_one_raises_nothing(others, outcome, story, why):
    before, after = (group_of([(end, story), (0.0, []), *others]) for end in (outcome, why))
    assert standing(after) < standing(before)
    if why in POLICYS:
        assert validated(after)["val_reward"] < validated(before)["val_reward"]
        (own, *rest), (failed, *same) = (list(trained(each).values()) for each in (before, after))
        assert failed == min(failed, *same) < max(same)
        assert sum(failed > each for each in same) <= sum(own > each for each in rest)


@pytest.mark.parametrize("scale", [1e-9, 1.0, 1e9, -1e9])
def test_a_failure_is_strictly_lowest_at_any_scale(scale):
    group = [played(scale, "a", 0), played("timeout", "a", 1)]
    finished, failed = trained(group).values()
    assert failed < finished and not ScoredGroup(group, lambda call: True, OPTIONS).is_flat


def test_between_equal_means_fewer_failures_win():
    few, many = Standing.of_each([[-1.0, -1.0, None], [-1.0, None, None]])
    assert few.mean == many.mean and many < few and max([many, few]) is few


def test_a_group_of_loopers_is_flat_and_one_that_the_world_broke_is_not():
    def flat(*endings):
        group = [played(ending, "a", n) for n, ending in enumerate(endings)]
        return ScoredGroup(group, lambda call: True, OPTIONS).is_flat

    assert flat("call_limit_exceeded", "agent_error") and flat(1.0, 1.0, "engine_error")
    assert not flat("engine_error", "engine_error") and not flat(0.0, "agent_error")


def test_float32_rounding_is_no_signal_and_small_or_large_rewards_are():
    draws = numpy.random.default_rng(0)
    vectors = [v / numpy.linalg.norm(v) for v in draws.normal(size=(64, 384)).astype("float32")]
    cosines = [float(v @ v) for v in vectors]
    assert len(set(cosines)) > 1
    for noise in (cosines, [1 - c for c in cosines], [250 * c for c in cosines]):
        assert are_equal(noise)
    for signal in ([0.0, 3e-7], [1e6, 1e6 + 1], [0.9999, 1.0], [0.123456, 0.123466]):
        assert not are_equal(signal)


def test_copies_of_a_task_do_not_shrink_the_standard_error():
    rewards = [random.Random(n).random() for n in range(10)]

    def error(copies):
        rollouts = [
            dataclasses.replace(played(reward, "a").rollout, task={"q": n, "id": 10 * copy + n})
            for copy in range(copies)
            for n, reward in enumerate(rewards)
        ]
        metrics = validation_metrics(rollouts, OPTIONS, 0.0)
        assert metrics["val_reward"] == pytest.approx(fmean(rewards))
        return metrics["val_error"]

    assert error(32) == pytest.approx(error(1)) == numpy.std(rewards, ddof=1) / 10**0.5
