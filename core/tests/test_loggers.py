"""TensorBoard's and Weights & Biases' own readers get back what a run logged."""

import json

import pytest
import wandb
from harness import fit_bandit, wants_b
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record
from wandb.sdk.internal.datastore import DataStore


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
    reader, rows = DataStore(), {}
    reader.open_for_scan(str(path))
    while data := reader.scan_data():
        items = Record.FromString(data).history.item
        if row := {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}:
            rows[row["step"]] = row
    for step in (1, 2):
        assert stored.metrics[step].items() <= rows[step].items()
