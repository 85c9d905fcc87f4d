"""TensorBoard's and Weights & Biases' own readers get back what a run logged."""

import json
import subprocess
import sys

import pytest
import wandb
from harness import fit_bandit, wants_b
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def test_tensorboard_has_every_step_once_across_a_resume(tmp_path):
    fit_bandit(wants_b, tmp_path, log_to="tensorboard")
    stored = fit_bandit(wants_b, tmp_path, log_to="tensorboard", steps=3)
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    for name in ("reward", "entropy", "grad_norm"):
        read = [(event.step, event.value) for event in events.Scalars(name)]
        assert read == [(step, pytest.approx(stored.metrics[step][name])) for step in (1, 2, 3)]


def test_wandb_keeps_every_step_offline(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    stored = fit_bandit(wants_b, tmp_path, log_to="wandb")
    wandb.teardown()
    (path,) = tmp_path.glob("run/wandb/offline-run-*/*.wandb")
    command = [sys.executable, "-m", "wandb", "leet", "history", path, "--keys", "reward,entropy"]
    rows = json.loads(subprocess.check_output(command))["rows"]
    for name in ("reward", "entropy"):
        read = [(row["step"], row[name]) for row in rows]
        assert read == [(step, stored.metrics[step][name]) for step in (1, 2)]
