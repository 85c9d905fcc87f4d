"""PPO's, DPO's and credit assignment's mathematics, against values worked out by hand."""

import math

import pytest
import torch
from harness import say
from torch_harness import runner_of, started, to_triplets

from agl import AGLError
from agl.plugin import ChatRequest, ScoredRollout, Triplet
from agl_algorithm_rl import _credit
from agl_algorithm_rl._batch import Batch
from agl_algorithm_rl._dpo import DPO, preference_loss
from agl_algorithm_rl._options import DPOOptions, GRPOOptions, PPOOptions
from agl_algorithm_rl._policy_loss import PolicyLoss
from agl_algorithm_rl._ppo import ValueHead, gae, token_rewards, value_loss
from agl_algorithm_rl._tensor_loss import WeightedLogprobs
from agl_engine_torch._model.packing import pack


def test_dpo_loss():
    # Margins of 3 and -1, at beta 0.5: ln(1 + e^-1.5) = 0.201413 and ln(1 + e^0.5) = 0.974077.
    loss = preference_loss(torch.tensor([[1.0, -2.0], [0.5, 1.5]]), 0.5)
    assert loss.item() == pytest.approx(0.587745, abs=1e-6)


async def test_dpo_takes_the_true_gradient_though_a_pair_spans_several_passes(tiny):
    async with started(tiny, micro_batch_tokens=1, max_grad_norm=1e9) as engine:
        await engine.learner.keep_reference()
        answer = await engine.complete(ChatRequest(say("Hi"), n=5, max_tokens=6))
        calls = to_triplets(answer, 1.0)
        await engine.learner.step(calls[:1], WeightedLogprobs([-1.0]))
        reference = [sum(each) for each in await engine.learner.logprobs(calls, reference=True)]

        def gain(index):
            call = calls[index]
            runner, tokens = runner_of(engine), (call.prompt_ids + call.response_ids)[:-1]
            (packed,) = pack({0: tokens}, 999)
            wanted = packed.paths[0][-len(call.response_ids) :]
            rows = runner.logits(runner.packed_hidden_states(packed, wanted))
            chosen = rows.log_softmax(-1)[range(len(rows)), call.response_ids]
            return chosen.sum() - reference[index]

        margins = torch.stack([gain(0) + gain(1) - gain(2), gain(3) - gain(4)])
        wanted = -torch.nn.functional.logsigmoid(0.3 * margins).mean()
        gradient = torch.cat(
            [g.flatten() for g in torch.autograd.grad(wanted, engine.learner._optimizer.weights)]
        )

        dpo = DPO(DPOOptions(beta=0.3))
        dpo.learner = engine.learner
        rollouts = [calls[:2], calls[2:3], calls[3:4], calls[4:]]
        metrics = await dpo.update(
            Batch([[(call, 0.0) for call in each] for each in rollouts]), 1.0
        )
    assert metrics["loss"] == pytest.approx(wanted.item(), rel=1e-4)
    assert metrics["grad_norm"] == pytest.approx(gradient.norm().item(), rel=1e-3)


def test_gae():
    # Errors: 0.9 * 0.4 - 0.5 = -0.14, then 0.5 + 0.9 * 0.8 - 0.4 = 0.82, then 1 - 0.8 = 0.2.
    # Each advantage is its error and 0.9 * 0.5 of the next.
    assert gae([0, 0.5, 1], [0.5, 0.4, 0.8], 0.9, 0.5) == pytest.approx([0.2695, 0.91, 0.2])


def test_rewards_fall_on_the_last_token_of_their_call():
    calls = [Triplet([1], [2, 3]), Triplet([1], [4, 5, 6])]
    assert token_rewards(ScoredRollout("r", 1.0, calls, [0.25, -0.5])) == [0, 0.25, 0, 0, 0.5]


def test_value_loss():
    values, old, returns = torch.tensor([[1.0, 0.1], [0.5, 0.0], [1.0, 0.5]])
    # The first is clipped to 0.7: half the mean of 0.3^2 and 0.4^2.
    assert value_loss(values, old, returns, 0.2).item() == pytest.approx(0.0625)
    assert value_loss(values, old, returns, None).item() == pytest.approx(0.04)


def test_the_value_head_learns_what_a_state_is_worth():
    states, returns = torch.eye(2, 16), torch.tensor([1.0, 0.0])
    head = ValueHead(16, PPOOptions())
    for _ in range(10):
        head.fit(states, head(states).detach(), returns)
    assert head(states).tolist() == pytest.approx([1, 0], abs=0.05)


def test_ppo_policy_loss():
    call = Triplet([1], [2, 3, 4, 5], logprobs=[-1.0] * 4)
    loss = PolicyLoss([[(call, [2.0, 2.0, -1.0, -1.0])]], PPOOptions())
    logprobs = torch.tensor([1.5, 0.5, 1.5, 0.5]).log() - 1
    # The lesser of each product and its clipped one: 1.2 * 2, 0.5 * 2, -1.5 and -0.8.
    assert loss.term(0, logprobs, torch.zeros(4)).item() == pytest.approx(-1.1 / 4)


def test_a_stale_token_is_weighted_by_its_capped_importance():
    call = Triplet([1], [2, 3], logprobs=[math.log(0.1)] * 2, policy_version=3)
    logprobs = torch.tensor([0.05, 0.9]).log().requires_grad_()
    PolicyLoss([[(call, 1.0)]], GRPOOptions(), version=5).term(
        0, logprobs, torch.zeros(2)
    ).backward()
    assert logprobs.grad.tolist() == pytest.approx([-0.5 / 2, -2 / 2])


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ({}, [3, 3, 3]),
        ({"credit": "discounted", "gamma": 0.5}, [1, 2, 2]),
        ({"credit": "mixed", "outcome_weight": 0.25}, [0.5, 1.25, 0.5]),
    ],
)
def test_credit(settings, shares):
    assert _credit.choose(GRPOOptions(**settings))(2.0, [0.0, 1.0, 0.0]) == shares


def test_smoothing_hands_a_reward_back_and_keeps_its_sum():
    assert _credit.smoothed([0, 0, 1], 0.5) == [0.25, 0.25, 0.5]


def test_a_users_credit_function_must_give_a_share_for_each_call(tmp_path):
    (tmp_path / "own_credit.py").write_text("def last(outcome, steps): return [0, outcome]")
    credit = _credit.choose(GRPOOptions(credit=f"{tmp_path}/own_credit.py:last"))
    assert credit(3.0, [0.0, 0.0]) == [0, 3]
    with pytest.raises(AGLError, match="for 3 calls"):
        credit(3.0, [0.0] * 3)
