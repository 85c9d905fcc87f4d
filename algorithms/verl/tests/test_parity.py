"""On one batch, verl's own functions and our GRPO give the same advantages and loss."""

import random

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from verl import DataProto
from verl.trainer.ppo.core_algos import get_policy_loss_fn
from verl.trainer.ppo.v1.utils import compute_advantage_for_multi_trajectories
from verl.workers.config import ActorConfig

from agl.plugin import Rollout, Trajectory, Triplet
from agl_algorithm_rl._advantages import assemble
from agl_algorithm_rl._loss import PolicyLoss
from agl_algorithm_rl._options import GRPOOptions
from agl_algorithm_verl._queue import fields_of, keyed
from agl_algorithm_verl._rows import arrange

OPTIONS = GRPOOptions()


def everything(_):
    return True


def trajectory(name, reward, turns, *, rewrites=False):
    draws, history, calls = random.Random(name), [1, 2, 3], []
    for turn in range(turns):
        reply = [draws.randrange(4, 50) for _ in range(draws.randint(1, 5))]
        logprobs = [-3 * draws.random() for _ in reply]
        calls.append(Triplet(history, reply, reward, logprobs, name))
        history = [1, 60 + turn] if rewrites else [*history, *reply, 51, 52]
    return Trajectory(Rollout(name, "run", {}, reward=reward), calls)


def drift(tokens):
    """How far the policy has moved on each token: often beyond the clip."""
    return torch.sin(tokens.float()) * 0.4


def test_turns_merge_where_their_tokens_continue_and_only_replies_are_in_the_loss():
    group = [trajectory("a", 1.0, 3), trajectory("b", 0.0, 3, rewrites=True)]
    (merged, apart), verdicts = arrange(group, everything, OPTIONS, by_token=False)
    assert (len(merged), len(apart), verdicts) == (1, 3, {"a": None, "b": None})
    for rows, each in zip((merged, apart), group, strict=True):
        trained = [t for row in rows for t, on in zip(row.response, row.mask, strict=True) if on]
        assert trained == [token for call in each.triplets for token in call.response_ids]


def test_advantages_and_loss_agree():
    groups = [
        [trajectory("a", 1.0, 1), trajectory("b", 0.0, 9, rewrites=True)],
        [trajectory("c", 0.2, 3), trajectory("d", 0.9, 2, rewrites=True), trajectory("e", 0.4, 1)],
    ]
    ours = assemble(groups, everything, OPTIONS)
    loss = PolicyLoss(ours.rollouts, OPTIONS)
    our_loss = sum(
        loss(index, torch.tensor(c.logprobs) + drift(torch.tensor(c.response_ids)), torch.zeros(1))
        for index, c in enumerate(loss.triplets)
    )

    rows = {}
    for uid, group in zip("xy", groups, strict=True):
        arranged, _ = arrange(group, everything, OPTIONS, by_token=False)
        rows |= {key: fields_of(uid, row) for key, row in keyed(uid, arranged).items()}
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
    assert by_token[0] == pytest.approx(0.5**0.5, abs=1e-5)  # the nine calls have one vote
    assert loss.means()["clipped"] > 0.2
    assert their_loss.item() == pytest.approx(our_loss.item(), abs=1e-6)
