"""`length_cost` favours the shorter of two successes, and never giving up."""

import dataclasses

import pytest
from harness import played

from agl_algorithm_rl._advantages import assemble
from agl_algorithm_rl._options import GRPOOptions


def advantages(rewards, lengths, **settings):
    group = []
    for number, (reward, length) in enumerate(zip(rewards, lengths, strict=True)):
        (call,) = (each := played(reward, ["agent"], number)).triplets
        call = dataclasses.replace(call, response_ids=[2] * length, logprobs=[0.0] * length)
        group.append(dataclasses.replace(each, triplets=[call]))
    batch = assemble([group], lambda _: True, GRPOOptions(length_cost=0.5, **settings))
    return [advantage for ((_, advantage),) in batch.rollouts]


def test_it_is_scaled_by_the_pass_rate():
    # Half pass, so each token short of the mean of 25 is worth 0.5 * 0.5 / 40.
    found = advantages([1, 1, 0, 0], [10, 40, 10, 40], advantages="dr_grpo")
    assert found == pytest.approx([0.59375, 0.40625, -0.40625, -0.59375])


def test_where_all_pass_it_alone_teaches_and_stays_small():
    short, long = advantages([1, 1], [99, 100])
    assert 0 < short == -long < 0.01


def test_where_none_passes_length_is_free():
    assert advantages([0, 0], [1, 100]) == []
    assert advantages([0.2, 0.4], [1, 100]) == advantages([0.2, 0.4], [5, 5])


def test_the_longest_success_beats_the_shortest_failure():
    *passed, failed = advantages([1, 1, 1, 0], [1, 1, 1000, 1])
    assert min(passed) > failed
