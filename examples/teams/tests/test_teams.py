import json
from pathlib import Path

import pytest
from harness import Stored, python_of, run_agl

HERE = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("team", "adapter"),
    [
        pytest.param("autogen", "autogen", marks=pytest.mark.slow),
        pytest.param("agents", "openai", marks=pytest.mark.slow),
        pytest.param("crewai", "crewai", marks=pytest.mark.apart),
    ],
)
def test_a_team_takes_real_steps_on_one_of_its_agents(team, adapter, tmp_path):
    small = ["tasks_per_step=1", "group_size=4", "max_tokens=20", f"python={python_of(adapter)}"]
    small.append(f"adapters={adapter}")
    done = run_agl(
        *("train", f"{team}_team.py:solve", "--train", "train.jsonl", "--config", "settings.yaml"),
        *("--steps", 2, "--agent-match", "editor", "--run", tmp_path / "run", "--json"),
        *(word for setting in small for word in ("--set", setting)),
        cwd=HERE,
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["step"] == 2
    stored = Stored(tmp_path / "run")
    for each in stored.trajectories:
        assert [triplet.agent for triplet in each.triplets] == ["writer", "editor"]
    stepped = {step: m for step, m in stored.metrics.items() if m.get("trained")}
    assert stepped
    for step, metrics in stepped.items():
        calls = [
            t for each in stored.trajectories if each.rollout.step == step for t in each.triplets
        ]
        edited = sum(len(call.response_ids) for call in calls if call.agent == "editor")
        assert metrics["trained_tokens"] == edited < metrics["response_tokens"]
        assert metrics["grad_norm"] > 0
        assert metrics["logprob_gap"] < 0.05
