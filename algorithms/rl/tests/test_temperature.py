"""The temperature of training rollouts is steered, unless the user or the learner fixes it."""

import pytest
from harness import fit_bandit, wants_b

from agl_algorithm_rl._temperature import steered
from agl_conformance._suites.bandit import BanditLearner


def temperatures(folder, steps, **settings):
    metrics = fit_bandit(wants_b, folder, steps=steps, **settings).metrics
    return [metrics[step]["temperature"] for step in range(1, steps + 1)]


def test_it_falls_while_replies_vary_and_rises_once_they_are_alike(tmp_path):
    whole = temperatures(tmp_path / "whole", 9)
    assert whole[:2] == [0.8, 0.7] and whole[-1] > 0.7
    temperatures(tmp_path / "parts", 7)
    assert temperatures(tmp_path / "parts", 9) == pytest.approx(whole)


def test_a_given_one_is_obeyed_after_a_resume_too(tmp_path):
    temperatures(tmp_path, 1, temperature=0.8)
    assert temperatures(tmp_path, 3) == [0.8] * 3


def test_a_learner_that_scores_at_only_one_gets_that(tmp_path, monkeypatch):
    monkeypatch.setattr(BanditLearner, "only_temperature", 1.0)
    assert temperatures(tmp_path, 2) == [1.0] * 2


def test_it_keeps_within_bounds():
    assert steered(1, 0.45) == 1 and steered(1, 0) == 1.15
    assert (steered(1.1, 0), steered(0.75, 9)) == (1.2, 0.7)
