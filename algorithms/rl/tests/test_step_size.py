"""`step_kl` is the learner's own, and the learning rate is steered by it."""

import math

import pytest
import torch
from harness import ask, fit_bandit, wants_b
from safetensors.torch import load_file

from agl_algorithm_rl._step_control import Target, usual_target
from agl_algorithm_rl._step_size import StepSize
from agl_conformance._suites.bandit import BanditSampler

TARGET = 0.003


def wants_letters(task, llm):
    return float(sum(map(str.isalpha, ask(llm, f"Task {task['id']}"))))


def fit(folder, model, **settings):
    usual = {"engine": "torch", "model": model, "precision": "float32", "max_tokens": 6}
    usual |= {"group_size": 4, "refill": 1, "warmup_steps": 0, "target_kl": TARGET}
    return fit_bandit(wants_letters, folder, **usual | settings).metrics


def test_the_samplers_gap_is_no_part_of_it(tmp_path, monkeypatch):
    honest = fit_bandit(wants_b, tmp_path / "a", steps=1).metrics[1]
    real = BanditSampler.sample

    async def off(self, request):
        (sample,) = await real(self, request)
        sample.logprobs[0] -= 0.09
        return [sample]

    monkeypatch.setattr(BanditSampler, "sample", off)
    shifted = fit_bandit(wants_b, tmp_path / "b", steps=1).metrics[1]
    assert shifted["logprob_gap"] == pytest.approx(0.09)
    assert shifted["step_kl"] == pytest.approx(honest["step_kl"], rel=1e-3)


@pytest.mark.parametrize("rate", [1e-4, 3e-2])
def test_a_rate_that_is_far_off_is_corrected_in_its_first_step(tmp_path, tiny, rate):
    metrics = fit(tmp_path, tiny, learning_rate=rate, steps=2)
    for step in (1, 2):
        assert TARGET / 16 <= metrics[step]["step_kl"] <= 4 * TARGET
        assert "steps_undone" not in metrics[step]
    assert not 0.5 < metrics[1]["rate_factor"] < 4


def test_a_step_that_cannot_be_rescaled_is_undone(tmp_path, tiny):
    metrics = fit(tmp_path, tiny, learning_rate=3e-2, lora=False, steps=1)
    assert metrics[1]["steps_undone"] and metrics[1]["step_kl"] > 4 * TARGET
    (saved,) = map(load_file, tmp_path.glob("**/*1/*.safetensors"))
    torch.testing.assert_close(saved, load_file(f"{tiny}/model.safetensors"), atol=0, rtol=0)


def test_it_resumes_exactly(tmp_path, tiny):
    whole = fit(tmp_path / "whole", tiny, learning_rate=3e-2, steps=2)
    fit(tmp_path / "parts", tiny, learning_rate=3e-2, steps=1)
    parts = fit(tmp_path / "parts", tiny, learning_rate=3e-2, steps=2)
    assert whole[2]["rate_factor"] < 0.5
    assert parts[2]["rate_factor"] == pytest.approx(whole[2]["rate_factor"], rel=1e-3)
    first, second = map(load_file, tmp_path.glob("**/*.safetensors"))
    torch.testing.assert_close(first, second, atol=1e-4, rtol=0)


def test_it_steers_unless_a_rate_is_given_in_any_command_of_the_run(tmp_path, tiny):
    def factor(steps, **settings):
        return fit(tmp_path, tiny, target_kl=None, steps=steps, **settings)[steps]["rate_factor"]

    assert factor(1) > 1
    assert factor(2, learning_rate=1e-4) == factor(3) == 1
    assert factor(4, learning_rate=None) > 1


def test_a_learner_that_cannot_undo_is_only_slowed(tmp_path):
    metrics = fit_bandit(wants_b, tmp_path, steps=2, warmup_steps=0, max_tokens=1).metrics
    assert metrics[1]["step_kl"] > metrics[1]["target_kl"] and metrics[2]["rate_factor"] < 1


def test_the_rate_follows_the_root_of_the_ratio_half_way_and_within_bounds():
    def after(kl, broken=0.0, scheduled=1.0):
        return Target(0.01, scheduled).change(StepSize(kl, broken))

    assert after(0.01) == after(0.0025, scheduled=0.5) == 1
    assert after(0.04) == pytest.approx(math.sqrt(0.5)) and after(0) == 3
    assert after(0.16) == 0.25 and after(50) == 0.1
    assert after(0.001, broken=0.75) == 0.5


def test_a_target_below_the_rounding_noise_neither_lowers_nor_raises_the_rate():
    target = Target(1e-5, noise=1e-3)
    assert [target.change(StepSize(kl, 0)) for kl in (0, 5e-4, 1e-3)] == [1, 1, 1]
    assert not target.correction(StepSize(0, 0))
    assert not target.is_far_exceeded(StepSize(2e-3, 0))
    assert target.is_far_exceeded(StepSize(1e-2, 0))


def test_the_usual_target_is_for_a_whole_rollout_and_falls_in_a_long_run():
    assert usual_target(2000, 1) == pytest.approx(usual_target(200, 1) / 10)
    assert usual_target(1, 1) == usual_target(2, 1) > 10 * usual_target(2, 1000)
