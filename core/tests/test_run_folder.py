"""What a run stores can be trusted."""

import asyncio
import errno
import json
import os
import shutil
import types
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
from harness import BANDIT, Stored, agent_file, ask, evaluate, fit_bandit, wants_b, write_jsonl

import agl
from agl._cli import main
from agl._contracts import registry
from agl._reports import run_contents
from agl.plugin import StoredRun
from agl_conformance._suites.bandit import BanditLearner

TINY = {"precision": "float32", "max_tokens": 3, "adapters": [], "learning_rate": 1e-2}
TINY |= {"group_size": 4, "kl_coef": 0.1}


def train(model, run, steps, **settings):
    def solve(task, llm):
        return sum(map(ord, ask(llm, "Hi"))) % 97

    agl.Trainer(model=model, run=run, steps=steps, **TINY | settings).fit(solve, [{}])
    return Stored(run).metrics[steps]


def test_spending_is_on_disk_after_each_call(server, tmp_path):
    def solve(task, llm):
        ask(llm, "hi")
        if not (tmp_path / "killed").exists():  # as the folder would be after kill -9
            shutil.copytree(tmp_path / "run", tmp_path / "killed/run")
        return 1

    evaluate(solve, server, tmp_path, token_budget=10)
    assert (
        "token_budget" in evaluate(solve, server, tmp_path / "killed", token_budget=10).result.error
    )
    assert len(server.bodies) == 1


@pytest.mark.parametrize("lora", [True, False])
def test_a_run_keeps_its_reference_when_its_parent_trains_on_and_is_removed(tiny, tmp_path, lora):
    parent = tmp_path / "a"
    train(tiny, parent, 1, lora=lora)
    unbroken = train(parent, tmp_path / "unbroken", 3)
    train(parent, tmp_path / "b", 1)
    train(tiny, parent, 2, lora=lora)
    train(parent, tmp_path / "b", 2)
    train(tmp_path / "b", tmp_path / "c", 1)
    shutil.rmtree(parent)
    assert train(parent, tmp_path / "b", 3)["kl"] == pytest.approx(unbroken["kl"], rel=1e-3)
    shutil.rmtree(tmp_path / "b")
    assert train(tmp_path / "b", tmp_path / "c", 2)["kl"] > 0


def test_a_project_moves_with_its_run_and_its_model(tiny, tmp_path):
    shutil.copytree(tiny, tmp_path / "old/model")
    train(tmp_path / "old/model", tmp_path / "old/runs/a", 1)
    new = (tmp_path / "old").rename(tmp_path / "new")
    as_model = agl.Trainer(model=new / "runs/a", **TINY)
    assert as_model.evaluate(lambda task, llm: len(ask(llm, "Hi")), [{}]).succeeded == 1
    newer = new.rename(tmp_path / "newer")
    assert train(newer / "model", newer / "runs/a", 2)["kl"] > 0

    shutil.copy(
        newer / "runs/a/checkpoints/step-000002/adapter_model.safetensors",
        newer / "model/model.safetensors",
    )
    with pytest.raises(agl.UsageError, match=r"not those that .* started from"):
        train(newer / "model", newer / "runs/a", 3)


@pytest.mark.parametrize(
    ("pattern", "damage", "words"),
    [
        ("store.db", Path.unlink, "its store.db is missing"),
        ("store.db", lambda path: path.write_text(""), "its store holds nothing of this run"),
        ("run.json", Path.unlink, "its run.json is missing"),
        ("checkpoints/step-000002/[!c]*", Path.unlink, "step-000002 is damaged: .* is missing"),
    ],
)
def test_a_damaged_folder_is_named_and_not_resumed(tmp_path, pattern, damage, words):
    fit_bandit(wants_b, tmp_path)
    damage(next((tmp_path / "run").glob(pattern)))
    with pytest.raises(agl.UsageError, match=words):
        fit_bandit(wants_b, tmp_path, steps=3)


def test_a_folder_that_is_deleted_in_mid_run_stops_it(server, tmp_path):
    with pytest.raises(agl.UsageError, match=r"its run\.json is missing"):
        evaluate(lambda task: shutil.rmtree(tmp_path / "run") or 1, server, tmp_path)


def test_a_full_disk_gives_a_message_and_leaves_the_last_checkpoint_whole(tmp_path, monkeypatch):
    async def fill(self, folder):
        (folder / "weights").write_text("half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    fit_bandit(wants_b, tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(BanditLearner, "save", fill)
        with pytest.raises(agl.AGLError, match=r"step-000003 could not be saved .*No space left"):
            fit_bandit(wants_b, tmp_path, steps=3)
    assert [path.name for path in tmp_path.glob("run/checkpoints/*")] == ["step-000002"]
    assert fit_bandit(wants_b, tmp_path, steps=3).result.step == 3


def test_a_run_that_cannot_be_written_to_is_read_and_left_as_it_was(tmp_path, monkeypatch):
    fit_bandit(wants_b, tmp_path)
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)  # root ignores modes

    async def read():
        async with run_contents.opened(tmp_path / "run") as (_, store):
            assert sorted(path.name for path in tmp_path.glob("run/store*")) == ["store.db"]
            with pytest.raises(agl.AGLError, match="readonly"):
                await store.put_metrics("run", 1, {"a": 1})
        async with StoredRun.open(tmp_path / "run") as run:
            return (await run.reading()).summary()

    assert asyncio.run(read())["step"] == 2


@pytest.mark.parametrize(
    ("name", "mark", "words"),
    [
        ("agl_engine", registry.hookimpl, "did you mean 'agl_engines'"),
        ("agl_engines", None, "hookimpl"),
    ],
)
def test_a_hook_that_would_never_be_called_is_reported(monkeypatch, name, mark, words):
    plugin = types.ModuleType("careless")
    setattr(plugin, name, mark(lambda: {}) if mark else lambda: {})
    monkeypatch.setattr(registry, "_BUILT_IN", ())
    monkeypatch.setattr(EntryPoint, "load", lambda self: plugin)
    monkeypatch.setattr(registry, "entry_points", lambda group: [EntryPoint("careless", "", group)])
    assert words in registry.registry.__wrapped__().broken["careless"]


def test_a_reward_model_on_an_engine_that_runs_none_is_a_usage_error(server, tmp_path):
    rewards = json.dumps([{"use": "model", "model": "m", "engine": "endpoint"}])
    with pytest.raises(agl.UsageError, match="the endpoint engine runs no reward model"):
        evaluate(lambda task: 1, server, tmp_path, rewards=rewards)


def test_a_resumed_run_keeps_its_defaults_and_may_name_removed_settings(tmp_path, capsys):
    data = write_jsonl(tmp_path / "tasks.jsonl", [{"id": n} for n in range(8)])
    agent = agent_file(tmp_path, "def solve(task, llm): return float(ask(llm, '?') == 'b')")
    command = ["train", agent, "--train", str(data), "--model", "m", "--run", str(tmp_path / "run")]
    command += ["--set", f"engine={BANDIT}", "--set", "adapters=[]"]
    assert main([*command, "--steps", "1"]) == 0
    record = json.loads((path := tmp_path / "run/run.json").read_text())
    record["settings"] |= {"scale_advantages": False, "loss_constant": 9, "failure_reward": "drop"}
    record["invocation"]["settings"] |= {"scale_advantages": "false", "loss_constant": "9"}
    path.write_text(json.dumps(record))

    assert main([*command, "--steps", "2"]) == 0
    settings = json.loads(path.read_text())["settings"]
    assert (settings["advantages"], settings["failure_reward"]) == ("dr_grpo", "drop")
    assert main([*command, "--set", "scale_advantages=false"]) == 2
    assert "no longer a setting: for false, set advantages=dr_grpo" in capsys.readouterr().err
