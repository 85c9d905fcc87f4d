"""The commands on each environment's page run as they are written, on a small scale."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from harness import ROOT, Stored, python_of, run_agl, vllm_reply, write_jsonl
from test_docs import commands, save_files

SHORT = ["--steps", "1", "--run", "run"]
for setting in ("tasks_per_step=1", "group_size=2", "refill=1", "max_tokens=8", "adapters=[]"):
    SHORT += ["--set", setting]


def shopping(body):
    if body["messages"][-1]["role"] == "tool":
        return vllm_reply(body, "Done.")
    function = {"name": "add", "arguments": '{"item": "Milk"}'}
    return vllm_reply(body, "", [{"id": "c", "type": "function", "function": function}])


def adding(body):
    """Works out the sum in the question."""
    text = body["messages"][-1]["content"].rpartition(":")[2].replace("- ", "-").strip("?")
    return vllm_reply(body, str(sum(int(w) for w in text.split() if w.lstrip("-").isdigit())))


@pytest.mark.parametrize(
    ("name", "script", "smaller"),
    [
        pytest.param("mcp", shopping, [], marks=pytest.mark.slow),
        pytest.param("simulated-users", None, [], marks=pytest.mark.slow),
        pytest.param("reasoning-gym", adding, ["val_size=2"], marks=pytest.mark.slow),
        pytest.param("verifiers", adding, ["size=2"], marks=pytest.mark.apart),
    ],
)
def test_a_page(name, script, smaller, server, tiny, tmp_path, monkeypatch):
    page, server.script = ROOT / f"docs/{name}.md", script
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    save_files(page, tmp_path)
    for part in ("train", "val"):
        task = {"question": f"Put milk on my {part} list.", "item": "milk", "answer": "milk"}
        write_jsonl(tmp_path / f"{part}.jsonl", [task])

    def agl(*arguments):
        arguments += tuple(flag for each in smaller for flag in ("--set", f"env_args.{each}"))
        if name == "verifiers":
            command = [python_of(name), "-m", "agl", *arguments, "--json"]
            done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
        else:
            done = run_agl(*arguments, "--json", cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    found = commands(page.read_text())
    assert found[-1][1] == "train"
    for _, *arguments in found:
        if arguments[0] == "eval":
            result = agl(*arguments, "--endpoint", server.url, "--set", "adapters=[]")
            assert result["mean_reward"] == 1
        elif name == "verifiers":  # its test environment has no torch
            assert agl(*arguments, "--dry-run")["dry_run"]["selected"] == ["agent"]
        else:
            assert agl(*arguments, *SHORT, "--model", tiny)["step"] == 1
            assert any(t.triplets for t in Stored(tmp_path / "run").trajectories if t.rollout.step)
