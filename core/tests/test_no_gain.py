"""A run that ends with no clear gain gives the likeliest reason."""

from types import SimpleNamespace

import pytest
from harness import fit_bandit, wants_b

from agl._cli.output import format_training
from agl._reports.no_gain import why_no_gain
from agl._reports.scores import Change

HELD_OUT = [{"id": n} for n in range(8)]
FAILING = {"groups": 10, "unsolved_groups": 7, "reward_p90": 0.2, "trained": 8}


def test_a_clear_gain_needs_no_reason(tmp_path):
    result = fit_bandit(wants_b, tmp_path, val=HELD_OUT, steps=14).result
    assert result.change.low > 0 and result.why_no_gain == []


def test_the_summary_repeats_the_diagnosis(tmp_path):
    hopeless = [{"wanted": "z", "id": n} for n in range(8)]
    result = fit_bandit(wants_b, tmp_path, hopeless[:4], hopeless[4:], steps=3).result
    assert [each.name for each in result.why_no_gain] == ["equal_rewards"]
    assert "Likely cause: in 12 of the last 12 groups" in format_training(result, [])


def test_a_healthy_run_that_was_too_short_says_so(tmp_path):
    hopeless = [each | {"wanted": "z"} for each in HELD_OUT]
    result = fit_bandit(wants_b, tmp_path, val=hopeless, steps=2).result
    assert [each.name for each in result.why_no_gain] == ["few_steps"]


@pytest.mark.parametrize(
    ("history", "settings", "difference", "reasons"),
    [
        ({1: FAILING}, {}, 0.1, ["rare_success"]),
        ({1: FAILING}, {"judge": "Be kind."}, 0.1, ["few_steps"]),
        ({1: FAILING | {"reward_p90": 1}}, {}, 0.1, ["few_steps"]),
        ({0: {"best_reward": 0.2}, 3: {"best_reward": 0.2}}, {}, 0, ["no_better_prompt"]),
        ({0: {"best_reward": 0.2}, 3: {"best_reward": 0.3}}, {}, 0.1, ["few_held_out"]),
        ({90: {"trained": 8}}, {}, 0.1, ["few_held_out"]),
        ({90: {"trained": 8}}, {}, -0.1, []),
    ],
)
def test_the_reason_fits_the_metrics(history, settings, difference, reasons):
    validation = SimpleNamespace(change=Change(30, difference, difference - 0.2, difference + 0.2))
    status = SimpleNamespace(history=history, validation=validation, diagnosis=[])
    assert [each.name for each in why_no_gain(status, settings)] == reasons
