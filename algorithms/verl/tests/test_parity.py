"""On one batch, verl's own functions and our GRPO give the same advantages and loss."""

import dataclasses
import random

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from verl import DataProto
from verl.trainer.ppo.core_algos import (
    compute_gae_advantage_return,
    compute_rloo_outcome_advantage,
    compute_value_loss,
    get_policy_loss_fn,
)
from verl.trainer.ppo.v1.utils import compute_advantage_for_multi_trajectories
from verl.workers.config import ActorConfig

from agl.plugin import Rollout, ScoredGroup, Trajectory, Triplet
from agl_algorithm_rl import GRPO, _ppo
from agl_algorithm_rl._advantages import assemble
from agl_algorithm_rl._options import GRPOOptions, PPOOptions
from agl_algorithm_rl._policy_loss import PolicyLoss
from agl_algorithm_verl._queue import fields_of, keyed
from agl_algorithm_verl._rows import Row, rows_of_batch
from agl_algorithm_verl._trainer import mean_gap

OPTIONS = GRPOOptions()


def everything(_):
    return True


def trajectory(name, reward, turns, *, rewrites=False, step=0.0, agents=None):
    """`agents` take turns, and maps each to its own reward. No reward means that it looped."""
    draws, history, calls = random.Random(name), [1, 2, 3], []
    for turn in range(turns):
        reply = [draws.randrange(4, 50) for _ in range(draws.randint(1, 5))]
        logprobs = [-3 * draws.random() for _ in reply]
        agent, own = list(agents.items())[turn % len(agents)] if agents else (None, 0.0)
        call = Triplet(history, reply, reward, logprobs, name, agent, step_reward=step + own)
        calls.append(dataclasses.replace(call, agent_reward=own))
        history = [1, 60 + turn] if rewrites else [*history, *reply, 51, 52]
    reason = "call_limit_exceeded" if reward is None else None
    return Trajectory(Rollout(name, "run", {}, reward=reward, reason=reason), calls)


def arranged(group, *, by_token):
    """The rows of each rollout."""
    batch = assemble([group], everything, OPTIONS, keeps_equal=by_token)
    rows = rows_of_batch(batch, by_token=by_token)
    return [[row for row in rows if row.rollout == n] for n in range(len(batch.rollouts))]


def drift(tokens):
    """How far the policy has moved on each token: often beyond the clip."""
    return torch.sin(tokens.float()) * 0.4


def test_turns_merge_where_their_tokens_continue_and_only_replies_are_in_the_loss():
    group = [trajectory("a", 1.0, 3), trajectory("b", 0.0, 3, rewrites=True)]
    merged, apart = arranged(group, by_token=False)
    assert (len(merged), len(apart)) == (1, 3)
    for rows, each in zip((merged, apart), group, strict=True):
        trained = [t for row in rows for t, on in zip(row.response, row.mask, strict=True) if on]
        assert trained == [token for call in each.triplets for token in call.response_ids]


def test_advantages_and_loss_agree():
    groups = [
        [trajectory("a", 1.0, 1), trajectory("b", 0.0, 9, rewrites=True)],
        [trajectory("c", 0.2, 3), trajectory("d", 0.9, 2, rewrites=True), trajectory("e", 0.4, 1)],
        [
            trajectory("f", 1.0, 5, step=-0.1, agents={"w": 1.0, "c": -1.0, "x": 0.0}),
            trajectory("g", 0.5, 3, step=0.2, agents={"w": 0.0, "c": 2.0, "x": 0.0}, rewrites=True),
            trajectory("h", None, 8, step=0.3, agents={"w": 5.0, "c": -0.5}),
        ],
    ]
    ours = assemble(groups, everything, OPTIONS)
    loss = PolicyLoss(ours.rollouts, OPTIONS)
    our_loss = sum(
        loss.term(
            index, torch.tensor(c.logprobs) + drift(torch.tensor(c.response_ids)), torch.zeros(1)
        )
        for index, c in enumerate(loss.triplets)
    )

    handed = rows_of_batch(ours, by_token=False)
    rows = {key: fields_of(row) for key, row in keyed(handed).items()}
    tokens, mask, scores, old = (
        pad_sequence([row[name] for row in rows.values()], batch_first=True)
        for name in ("responses", "response_mask", "rm_scores", "rollout_log_probs")
    )
    data = DataProto.from_dict(
        {"response_mask": mask, "token_level_rewards": scores},
        {"uid": np.array([row["uid"] for row in rows.values()], dtype=object)},
    )
    theirs = compute_advantage_for_multi_trajectories(data, list(rows), "grpo").batch["advantages"]
    config = ActorConfig(strategy="fsdp2", rollout_n=2, use_dynamic_bsz=True)
    their_loss, _ = get_policy_loss_fn("vanilla")(
        old, old + drift(tokens), theirs, mask.bool(), config.loss_agg_mode, config
    )

    by_token = [a for calls in ours.rollouts for call, a in calls for _ in call.response_ids]
    assert theirs[mask.bool()].tolist() == pytest.approx(by_token, abs=1e-5)
    own = pad_sequence([torch.tensor(row.advantages) for row in handed], batch_first=True)
    assert own[mask.bool()].tolist() == pytest.approx(by_token, abs=1e-6)
    assert by_token[0] == pytest.approx(0.5**0.5, abs=1e-5)  # the nine calls have one vote
    assert loss.means()["clipped"] > 0.2
    assert their_loss.item() == pytest.approx(our_loss.item(), abs=1e-6)


def test_rloo_agrees():
    returns = [1.0, 0.25, 0.0, -2.0, 1.0]
    scores = torch.tensor(returns)[:, None]
    theirs, _ = compute_rloo_outcome_advantage(scores, torch.ones(5, 1), np.zeros(5))
    ours = GRPO(GRPOOptions(advantages="rloo")).advantages(returns)
    assert ours == pytest.approx(theirs[:, 0].tolist(), abs=1e-6)


@pytest.mark.parametrize("name", ["gspo", "cispo"])
def test_the_other_losses_and_their_gradients_agree(name):
    calls = [trajectory(str(n), 0.0, 1).triplets[0] for n in range(12)]
    options = GRPOOptions(loss=name, clip=0.1, clip_high=0.15)
    credited = [[(call, (-1.0) ** n * (n + 1))] for n, call in enumerate(calls)]
    loss = PolicyLoss(credited, options, surrogate=GRPO(options).loss)
    tokens, old = (
        pad_sequence([torch.tensor(getattr(call, field)) for call in calls], batch_first=True)
        for field in ("response_ids", "logprobs")
    )
    now, mask = (old + drift(tokens)).requires_grad_(), tokens > 0
    ours = sum(loss.term(n, now[n][mask[n]], torch.zeros(1)) for n in range(12))

    clips = {"clip_ratio_low": 0.1, "clip_ratio_high": 0.15}
    config = ActorConfig(strategy="fsdp2", rollout_n=2, use_dynamic_bsz=True, **clips)
    advantages = torch.tensor([each for ((_, each),) in credited])[:, None].expand_as(old)
    theirs, logged = get_policy_loss_fn(name)(old, now, advantages, mask, "token-mean", config)
    assert logged["actor/pg_clipfrac"] > 0.1
    assert ours.item() == pytest.approx(theirs.item(), abs=1e-5)
    assert torch.allclose(
        *(torch.autograd.grad(each, now)[0] for each in (ours, theirs)), atol=1e-6
    )


@pytest.mark.parametrize("rewrites", [False, True])
def test_under_gae_an_agents_reward_is_one_return_however_many_calls(rewrites):
    group = [trajectory("a", 0.0, 5, agents={"w": 1.0}, rewrites=rewrites)]
    (rows,) = arranged(group, by_token=True)
    assert [sum(row.rewards) for row in rows] == [1.0] * (5 if rewrites else 1)
    assert sum(_ppo.token_rewards(ScoredGroup(group, everything, OPTIONS).rollouts[0])) == 1.0


def test_under_gae_a_row_sees_what_later_rows_earn():
    group = [trajectory("a", 1.0, 3, step=-0.25, rewrites=True)]
    (rows,) = arranged(group, by_token=True)
    assert [sum(row.rewards) for row in rows] == [0.25, 0.5, 0.75]


def test_ppos_advantages_and_losses_agree():
    options = PPOOptions(gamma=0.9, value_clip=0.2)
    group = [
        trajectory("a", 1.0, 4, step=-0.1, agents={"w": 0.5}),
        trajectory("b", 0.3, 2, step=0.2, agents={"w": -1.0}),
        trajectory("c", None, 6, step=-0.1, agents={"w": 2.0}),
    ]
    rows = [fields_of(row) for (row,) in arranged(group, by_token=True)]
    tokens, mask, scores, old = (
        pad_sequence([row[name] for row in rows], batch_first=True)
        for name in ("responses", "response_mask", "rm_scores", "rollout_log_probs")
    )
    values, on = torch.cos(tokens.float()), mask.bool()
    advantages, returns = compute_gae_advantage_return(scores, values, mask, 0.9, 0.95)

    scored = ScoredGroup(group, everything, options).rollouts
    estimates = [
        _ppo.gae(_ppo.token_rewards(each), values[n][on[n]].tolist(), 0.9, 0.95)
        for n, each in enumerate(scored)
    ]
    raw = torch.cat(list(map(torch.tensor, estimates)))
    assert _ppo.whitened(raw).tolist() == pytest.approx(advantages[on].tolist(), abs=1e-5)

    moved = values + drift(tokens)
    ours = _ppo.value_loss(moved[on], values[on], raw + values[on], 0.2)
    theirs = compute_value_loss(moved, returns, values, mask, 0.2)[0]
    assert ours.item() == pytest.approx(theirs.item(), abs=1e-6)

    by_token = iter(_ppo.whitened(raw).tolist())
    credited = [[(c, [next(by_token) for _ in c.response_ids]) for c in s.calls] for s in scored]
    loss = PolicyLoss(credited, options)
    ours = sum(
        loss.term(
            index, torch.tensor(c.logprobs) + drift(torch.tensor(c.response_ids)), torch.zeros(1)
        )
        for index, c in enumerate(loss.triplets)
    )
    config = ActorConfig(strategy="fsdp2", rollout_n=2, use_dynamic_bsz=True)
    theirs, _ = get_policy_loss_fn("vanilla")(
        old, old + drift(tokens), advantages, on, config.loss_agg_mode, config
    )
    assert ours.item() == pytest.approx(theirs.item(), abs=1e-6)


def test_errors_of_the_sampler_do_not_cancel_in_the_gap():
    row = Row([1], response=[2, 3, 4], mask=[1, 1, 0], logprobs=[-1.5, -0.5, 0.0])
    assert mean_gap({"row": row}, {"row": torch.tensor([-1.0, -1.0, -9.0])}) == 0.5


def test_a_subgroup_of_equal_rewards_leaves_the_rest_of_its_group_to_train():
    group = [
        trajectory("a", 0.0, 2, agents={"w": 1.0, "c": 1.0}),
        trajectory("b", 0.0, 2, agents={"w": 2.0, "c": 1.0}),
        trajectory("c", 0.0, 1, agents={"c": 1.0}),
    ]
    batch = assemble([group], everything, OPTIONS)
    assert batch.verdicts == {"a": None, "b": None, "c": "equal_rewards"}
    assert [max(row.advantages, key=abs) for row in rows_of_batch(batch, by_token=False)] == (
        pytest.approx([-(0.5**0.5), 0.5**0.5], abs=1e-5)
    )
