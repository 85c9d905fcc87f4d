"""The trainer, the server and the runners, each in its own process or environment."""

import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import psycopg
import pymongo
import pytest
import services
from harness import (
    ROOT,
    SMOL,
    Stored,
    run_agl,
    spawn_agl,
    text_of,
    vllm_reply,
    wait_until,
    write_jsonl,
)

import agl

AGENT = """
import importlib.util, json, pathlib, time, urllib.request
import agl

def ask(llm, text):
    body = json.dumps({"messages": [{"role": "user", "content": text}], "max_tokens": 8}).encode()
    key = {"Authorization": f"Bearer {llm.api_key}"}
    request = urllib.request.Request(f"{llm.base_url}/chat/completions", body, key)
    return json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]

def solve(task, llm):
    assert not importlib.util.find_spec("torch")
    return -len(ask(llm, task["q"]))

def careless(task, llm):
    ask(llm, "first")
    agl.emit_reward(0.5)
    pathlib.Path("waiting").touch()
    while not pathlib.Path("down").exists():
        time.sleep(0.01)
    pathlib.Path("calling").touch()
    try:
        return len(ask(llm, "second"))
    except OSError:
        return 0
"""


@pytest.mark.slow
def test_a_runner_with_no_torch_trains_a_real_model_through_a_server(tmp_path, monkeypatch):
    uv, python = Path(sys.executable).with_name("uv"), tmp_path / "env/bin/python"
    subprocess.check_call([uv, "venv", "-q", "--python", sys.executable, tmp_path / "env"])
    subprocess.check_call([uv, "pip", "install", "-q", "--python", python, "-e", ROOT / "core"])
    (tmp_path / "agent.py").write_text(AGENT)
    write_jsonl(tmp_path / "tasks.jsonl", [{"q": "Name a colour."}, {"q": "Name a fruit."}])
    with (
        services.agl_server(tmp_path, token="s3cret") as server,
        services.agl_runner(tmp_path, server, "agent.py:solve", token="s3cret", python=python),
    ):
        monkeypatch.setenv("AGL_TOKEN", "s3cret")
        train = (
            f"train --server {server.url} --train tasks.jsonl --model {SMOL} --steps 2 --run run"
        )
        done = run_agl(*train.split(), cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        status = json.loads(run_agl("status", tmp_path / "run", "--json").stdout)
    assert (status["step"], status["rollouts"]["succeeded"]) == (2, 32)
    assert status["metrics"]["grad_norm"] > 0 and status["metrics"]["logprob_gap"] < 0.05


@pytest.mark.slow
def test_an_agent_never_sees_the_server_restart_nor_a_clock_that_differs(
    server, tmp_path, monkeypatch
):
    (tmp_path / "agent.py").write_text(AGENT)
    an_hour_ahead = SimpleNamespace(time=lambda: time.time() + 3600, monotonic=time.monotonic)
    monkeypatch.setattr("agl._gateway.recorder.time", an_hour_ahead)
    with (
        services.agl_server(tmp_path) as served,
        services.agl_runner(tmp_path, served, "agent.py:careless", "--set", "adapters="),
        ThreadPoolExecutor(1) as pool,
    ):
        trainer = agl.Trainer(
            model="m", endpoint=server.url, server=served.url, run=tmp_path / "run"
        )
        running = pool.submit(trainer.evaluate, None, [{}])
        wait_until((tmp_path / "waiting").exists)
        served.kill()
        (tmp_path / "down").touch()
        wait_until((tmp_path / "calling").exists)
        served.start()
        assert running.result().mean_reward == len("re: second") + 0.5
        stored = Stored(tmp_path / "run")
    assert len(stored.attempts[0]) == 1
    calls = [(text_of(call), call.step_reward) for call in stored.triplets]
    assert calls == [("re: first", 0.5), ("re: second", 0)]


@pytest.fixture(scope="module")
def ray():
    with services.ray_cluster() as env:
        yield env


@pytest.mark.slow
@pytest.mark.parametrize("through_a_server", [False, True])
def test_a_ray_cluster_runs_the_sql_examples_rollouts(ray, server, tmp_path, through_a_server):
    from sql_tasks import generate

    def answer_all_at_once(body):  # so that both runners must take part
        everyone.wait()
        return vllm_reply(body, "SELECT 1")

    everyone, server.script = threading.Barrier(6, timeout=120), answer_all_at_once
    write_jsonl(tmp_path / "tasks.jsonl", generate(tmp_path)[1][:6])
    with services.agl_server(tmp_path) as served:
        command = ["eval", "sql_agent.py:solve", "--data", tmp_path / "tasks.jsonl", "--json"]
        command += ["--model=m", "--endpoint", server.url, "--run", tmp_path / "run", "--runners=2"]
        command += ["--set=executor=ray", "--set=concurrency=3", "--set=adapters=langgraph"]
        command += ["--server", served.url] * through_a_server
        done = spawn_agl(*command, cwd=ROOT / "examples/sql", env=ray)
        assert done.returncode == 0, done.stderr
        stored = Stored(tmp_path / "run")
    assert json.loads(done.stdout)["succeeded"] == 6
    assert {each.triplets[0].agent for each in stored.trajectories} == {"write"}
    assert len({attempts[0].runner for attempts in stored.attempts}) == 2


@pytest.mark.parametrize("kind", ["postgresql", "mongodb"])
def test_a_database_serves_a_run_directly_and_refuses_a_later_format(
    kind, database, server, tmp_path, monkeypatch
):
    url, _ = database(kind)
    monkeypatch.setenv("AGL_STORE_PASSWORD", "pg@secret")
    trainer = agl.Trainer(model="m", endpoint=server.url, store=url, run=tmp_path / "run")
    assert trainer.evaluate(lambda task: 1, [{}] * 3).succeeded == 3
    assert "secret" not in (tmp_path / "run/run.json").read_text()
    assert (
        json.loads(run_agl("status", tmp_path / "run", "--json").stdout)["rollouts"]["succeeded"]
        == 3
    )

    def set_format(version):
        if kind == "postgresql":
            with psycopg.connect(url) as db:
                db.execute("UPDATE agl_format SET version = %s", (version,))
        else:
            with pymongo.MongoClient(url) as client:
                client.agl.agl_meta.update_one({}, {"$set": {"format": version}})

    set_format(4)
    try:
        with pytest.raises(agl.UsageError, match="store format 4, but this AGL reads 3"):
            trainer.evaluate(lambda task: 1, [{}])
    finally:
        set_format(3)


def test_a_wrong_password_is_named_at_once_and_not_shown(database):
    url = database("postgresql")[0].replace("pg%40secret", "hunter2")
    refused = spawn_agl("serve", "--store", url, "--port", 0)
    assert (refused.returncode, "Waiting" in refused.stderr) == (2, False)
    assert "authentication failed" in refused.stderr and "hunter2" not in refused.stderr
