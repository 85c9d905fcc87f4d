"""`step_kl` is the learner's own, and `target_kl` steers the learning rate by it."""

import math
from statistics import median

import pytest
import torch
from harness import ask, fit_bandit, wants_b
from safetensors.torch import load_file

from agl_algorithm_rl._step_size import StepSize, steered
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


@pytest.mark.slow
@pytest.mark.parametrize("rate", [1e-4, 3e-2])
def test_a_rate_that_is_far_off_comes_to_the_target(tmp_path, tiny, rate):
    metrics = fit(tmp_path, tiny, learning_rate=rate, steps=12)
    assert TARGET / 3 < median(metrics[step]["step_kl"] for step in (10, 11, 12)) < TARGET * 3
    assert max(own.get("step_kl", 0) for own in metrics.values()) <= 8 * TARGET
    assert ("steps_undone" in metrics[1]) == (rate > 1e-3)


def test_it_resumes_exactly(tmp_path, tiny):
    whole = fit(tmp_path / "whole", tiny, learning_rate=3e-2, steps=2)
    fit(tmp_path / "parts", tiny, learning_rate=3e-2, steps=1)
    parts = fit(tmp_path / "parts", tiny, learning_rate=3e-2, steps=2)
    assert whole[1]["steps_undone"] and whole[2]["rate_factor"] < 0.5
    assert parts[2]["rate_factor"] == pytest.approx(whole[2]["rate_factor"], rel=1e-3)
    first, second = map(load_file, tmp_path.glob("**/*.safetensors"))
    torch.testing.assert_close(first, second, atol=1e-4, rtol=0)


def test_the_rate_follows_the_root_of_the_ratio_half_way_and_within_bounds():
    def after(kl, broken=0.0, scheduled=1.0):
        return steered(1, StepSize(kl, broken), 0.01, scheduled)

    assert after(0.01) == after(0.0025, scheduled=0.5) == 1
    assert after(0.04) == pytest.approx(math.sqrt(0.5)) and after(0) == 1.5
    assert after(0.16) == 0.25 and after(50) == 0.1
    assert after(0.001, broken=0.75) == 0.5
