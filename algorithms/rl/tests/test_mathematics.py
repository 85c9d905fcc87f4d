"""Advantages and losses against values worked out by hand."""

import functools
import math

import pytest
import torch
import transformers

from agl.plugin import Rollout, Trajectory, Triplet
from agl_algorithm_rl._advantages import (
    assemble,
    call_advantages,
    centered,
    leave_one_out,
    max_likelihood,
)
from agl_algorithm_rl._credit import discounted
from agl_algorithm_rl._options import GRPOOptions
from agl_algorithm_rl._policy_loss import PolicyLoss
from agl_algorithm_rl._schedule import rate_factor
from agl_algorithm_rl._trainer_state import TrainerState

UNSCALED = centered


def flat(rows):
    return [value for row in rows for value in row]


def test_a_rollout_has_one_vote_however_many_calls_it_made():
    outcomes, steps = [1, 0], [[0], [0] * 9]
    assert call_advantages(outcomes, steps, advantages=UNSCALED) == [[0.5], [-0.5] * 9]
    # The standard deviation of (1, 0) is sqrt(1/2).
    scaled = flat(call_advantages(outcomes, steps))
    assert scaled == pytest.approx([0.707106] + [-0.707106] * 9, abs=1e-5)


def test_advantages_are_standardised_within_the_group():
    # Mean 1/4; squares 9/16 + 3/16 over 3 degrees of freedom: a deviation of 1/2.
    assert flat(call_advantages([1, 0, 0, 0], [[0]] * 4)) == pytest.approx(
        [1.5, -0.5, -0.5, -0.5], abs=1e-5
    )
    assert flat(call_advantages([2, 4, 6], [[0]] * 3)) == pytest.approx([-1, 0, 1], abs=1e-5)


def trajectory(id, reward, reason=None, calls=(("write", 0.0),), token_errors=()):
    triplets = [
        Triplet([1], [2], None if reward is None else reward + step, agent=agent, step_reward=step)
        for agent, step in calls
    ]
    return Trajectory(
        Rollout(id, "run", {}, reward=reward, reason=reason), triplets, [*token_errors]
    )


def credit(group, selects=lambda triplet: True, **options):
    batch = assemble([group], selects, GRPOOptions(advantages="dr_grpo", **options))
    return [[advantage for _, advantage in calls] for calls in batch.rollouts], batch.verdicts


def test_a_step_reward_counts_in_the_return_and_can_raise_its_own_call():
    group = [trajectory("a", 1, calls=[("x", 1.0), ("x", 0.0)]), trajectory("b", 0.5)]
    assert credit(group)[0] == [[0.75, 0.75], [-0.75]]  # the baseline is the mean of 2 and 0.5
    from_here_on = functools.partial(discounted, gamma=1)
    assert call_advantages([1, 0.5], [[1, 0], [0]], from_here_on, advantages=UNSCALED) == [
        [0.75, 0],
        [-0.75],
    ]


def test_rollouts_without_a_reward_are_left_out_and_the_rest_trains():
    group = [
        trajectory("good", 1),
        trajectory("nan", None, "reward_not_finite"),
        trajectory("lost", None, "engine_error"),
        trajectory("silent", 5, calls=()),
        trajectory("no ids", 5, token_errors=["no `token_ids`"]),
        trajectory("bad", 0),
    ]
    assert credit(group) == (
        [[0.5], [-0.5]],
        {
            "good": None,
            "bad": None,
            "nan": "reward_not_finite",
            "lost": "engine_error",
            "silent": "no_calls",
            "no ids": "no_token_ids",
        },
    )


def test_a_crash_is_penalised_unless_dropped_and_a_machinery_fault_never():
    group = [
        trajectory("a", 1),
        trajectory("b", None, "timeout"),
        trajectory("c", None, "runner_lost"),
    ]
    assert credit(group) == ([[0.5], [-0.5]], {"a": None, "b": None, "c": "runner_lost"})
    assert credit(group, failure_reward="drop")[1]["b"] == "timeout"
    assert credit(group, failure_reward=-1)[0] == [[1], [-1]]


def test_a_policy_that_loops_ranks_below_all_that_finished():
    looping = trajectory("c", None, "call_limit_exceeded", calls=[("x", 9.0)] * 2)
    group = [trajectory("a", 4), trajectory("b", 1), looping]
    assert credit(group)[0] == [[3], [0], [-3, -3]]
    assert credit(group, exhausted_reward="drop")[1]["c"] == "call_limit_exceeded"


def test_equal_rewards_teach_nothing():
    group = [trajectory("a", 0.1 + 0.2), trajectory("b", 0.3)]
    assert credit(group) == ([], {"a": "equal_rewards", "b": "equal_rewards"})


def test_only_selected_agents_are_credited():
    both = [("write", 0.0), ("check", 0.0)]
    group = [trajectory("a", 1, calls=both), trajectory("b", 0, calls=both), trajectory("c", 9)]
    values, verdicts = credit(group, lambda triplet: triplet.agent == "check")
    assert (values, verdicts["c"]) == ([[0.5], [-0.5]], "no_matching_calls")


def total_loss(rollouts, current, reference=None, **options):
    loss = PolicyLoss(rollouts, GRPOOptions(**options))
    loss.reference = reference
    tensors = [torch.tensor(row, requires_grad=True) for row in current]
    total = sum(
        loss.term(index, row, torch.full_like(row, 2.0)) for index, row in enumerate(tensors)
    )
    total.backward()
    return total.item(), flat(row.grad.tolist() for row in tensors)


def call(probabilities, advantage):
    logprobs = [math.log(p) for p in probabilities]
    return Triplet([1], [2] * len(logprobs), logprobs=logprobs), advantage


@pytest.mark.parametrize(
    ("advantage", "loss", "gradients"),
    [(1, -(1.2 + 1 + 0.5) / 3, [0, -1 / 3, -0.5 / 3]), (-1, (2 + 1 + 0.8) / 3, [2 / 3, 1 / 3, 0])],
)
def test_the_ratio_to_the_sampler_is_clipped(advantage, loss, gradients):
    current = [[math.log(p) for p in (0.4, 0.2, 0.1)]]  # ratios of 2, 1 and 1/2
    value, slopes = total_loss([[call([0.2] * 3, advantage)]], current)
    assert [value, *slopes] == pytest.approx([loss, *gradients], abs=1e-6)


@pytest.mark.parametrize(
    ("average", "expected"), [("token", (3 - 1) / 4), ("rollout", 0), ("constant", (3 - 1) / 1024)]
)
def test_the_loss_is_averaged_as_set(average, expected):
    rollouts = [[call([1], 1)], [call([1], -1), call([1, 1], -1)]]
    value, _ = total_loss(rollouts, [[0.0], [0.0], [0.0, 0.0]], loss_average=average)
    assert value == pytest.approx(expected, abs=1e-6)


def test_kl_and_entropy_terms():
    half, quarter = [[math.log(0.5)]], [[math.log(0.25)]]
    value, _ = total_loss([[call([0.5], 0)]], half, quarter, kl_coef=0.1, entropy_coef=0.01)
    assert value == pytest.approx(0.1 * (0.5 + math.log(2) - 1) - 0.01 * 2, abs=1e-6)


def test_every_task_is_drawn_once_an_epoch_whatever_the_step_size():
    position = TrainerState()
    drawn = flat(position.draw(3, 7, seed=1) for _ in range(7))
    assert [sorted(drawn[start : start + 7]) for start in (0, 7, 14)] == [list(range(7))] * 3
    assert drawn[:7] != drawn[7:14]
    assert TrainerState(tasks_drawn=7).draw(5, 7, seed=1) == drawn[7:12]


def test_rloo_and_maxrl():
    assert leave_one_out([1.0, 0.0, 0.0, 0.0]) == pytest.approx([1, -1 / 3, -1 / 3, -1 / 3])
    assert max_likelihood([1.0, 0.0, 0.0, 0.0]) == pytest.approx([3, -1, -1, -1], rel=1e-4)
    # A mean below zero would turn the order upside down.
    assert max_likelihood([0.0, -1.0, -1.0, -1.0]) == pytest.approx([3, -1, -1, -1], rel=1e-4)


@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine"])
@pytest.mark.parametrize("warmup", [0, 3])
def test_schedules_are_those_of_trls_trainer_less_their_steps_at_zero(schedule, warmup):
    name = schedule.replace("constant", "constant_with_warmup")
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    (theirs,) = transformers.get_scheduler(name, optimizer, warmup, 11).lr_lambdas
    ours = [rate_factor(step, 10, warmup, schedule) for step in range(1, 11)]
    assert ours == pytest.approx([theirs(step) for step in range(1, 11)]) and min(ours) > 0
