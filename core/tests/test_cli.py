import json
import subprocess
import sys
from pathlib import Path

import pytest
from harness import run_agl, spawn_agl, vllm_reply, write_jsonl

from agl._cli import main
from agl._storage.run_folder import RunFolder

AGENT = """
import openai
print("noise at import")
client = openai.OpenAI()
def solve(task):
    print("noise")
    reply = client.chat.completions.create(model="m", messages=[{"role": "user", "content": "hi"}])
    return task["n"] * (reply.choices[0].message.content == "re: hi")
def greedy(task, database):
    return 1
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OPENAI_API_KEY")
    Path("agent.py").write_text(AGENT)
    Path("broken.py").write_text("\nimport no_such_library\n")
    Path("bad.jsonl").write_text("{}\n{oops\n")
    Path("typo.yaml").write_text("group_sise: 4\n")
    write_jsonl(Path("tasks.jsonl"), [{"n": 1}, {"n": 2}, {}])


def test_eval_status_and_triplets_print_their_fixed_keys(project, server):
    command = ["eval", "agent:solve", "--data", "tasks.jsonl", "--model", "m", "--run", "run"]
    evaluated = spawn_agl(*command, "--endpoint", server.url, "--json")
    wanted = {"tasks": 3, "succeeded": 2, "failed": 1, "mean_reward": 1.0}
    assert (evaluated.returncode, json.loads(evaluated.stdout).items() >= wanted.items()) == (
        0,
        True,
    )
    assert "KeyError: 'n'" in evaluated.stderr

    status = json.loads(run_agl("status", "run", "--json").stdout)
    assert (status["step"], status["rollouts"]["succeeded"]) == (0, 2)
    assert status["dropped"] == {"agent_error": 1}

    first, _ = map(json.loads, run_agl("triplets", "run").stdout.splitlines())
    assert (first["task"], first["reward"], first["response_ids"]) == ({"n": 1}, 1, [*b"re: hi", 0])
    assert first.keys() >= {"rollout_id", "agent", "prompt_ids", "logprobs", "policy_version"}


def test_eval_exits_1_if_none_succeeded(project, server, capsys):
    write_jsonl(Path("tasks.jsonl"), [{}])
    command = "eval agent.py:solve --data tasks.jsonl --model m --json --set adapters= --endpoint"
    assert main([*command.split(), server.url]) == 1
    assert json.loads(capsys.readouterr().out)["succeeded"] == 0


def test_eval_compares_with_a_baseline_task_by_task(project, server, capsys):
    server.script = lambda body: vllm_reply(body, "wrong" if body["model"] == "old" else None)
    command = "eval agent.py:solve --data tasks.jsonl --model new --baseline old --json --endpoint"
    assert main([*command.split(), server.url, "--set=adapters="]) == 0
    change = json.loads(capsys.readouterr().out)["change"]
    assert change == pytest.approx(
        {"pairs": 3, "difference": 1, "low": -1.484, "high": 3.484}, 1e-3
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("agent.py:solve --train nothing.jsonl", "nothing.jsonl: no such file"),
        ("agent.py:solve --val bad.jsonl", "bad.jsonl line 2: not valid JSON"),
        ("agent.py:solve --model ./no/such/model", "model './no/such/model' cannot be read"),
        ("agent.py:solve --algorithm gpro", "unknown algorithm 'gpro': did you mean 'grpo'?"),
        ("agent.py:solve --config typo.yaml", "did you mean 'group_size'?"),
        ("agent.py:solve --set learning_rate=fast", "learning_rate='fast'"),
        ("agent.py:solve --set steps", "key=value"),
        ("agent.py:solve --set patience=2", "pass --val"),
        ("agent.py:solve --steps 0", "steps='0'"),
        ("agent.py:solve --agent-match (", "not a regular expression"),
        ("agent.py:solve --device quantum", "unknown device 'quantum'"),
        ("agent.py:solve --store redis://x", "unknown store 'redis'"),
        ("agent.py:solve --endpoint http://127.0.0.1:1", "grpo changes weights"),
        ("agent.py:solve --run .", "holds other files"),
        ("agent.py:solve --frobnicate", "unrecognized arguments"),
        ("agent.py:slove", "did you mean 'solve'?"),
        ("agent.py:greedy", "parameter 'database' that nothing fills"),
        ("agent.py", "file.py:function"),
        ("missing.py:solve", "missing.py: no such file"),
        ("broken.py:solve", "broken.py line 2: fails to import (ModuleNotFoundError"),
        ("--command cat", "--command and --reward go together"),
        ("", "give one agent"),
    ],
)
def test_bad_input_gets_one_line_before_any_model_loads(
    project, tiny, capsys, monkeypatch, arguments, message
):
    monkeypatch.setattr(
        "agl_engine_torch._engine.TorchEngine.start", lambda _: pytest.fail("loaded")
    )
    base = ["train", "--train", "tasks.jsonl", "--model", tiny, "--run", "run"]
    capsys.readouterr()
    assert main([*base, *arguments.split()]) == 2
    output, errors = capsys.readouterr()
    assert (output, errors.count("\n"), message in errors) == ("", 1, True), errors
    assert not Path("run").exists()


def test_a_second_run_on_a_folder_is_refused(project, server):
    command = ["eval", "agent.py:solve", "--data", "tasks.jsonl", "--model", "m", "--run", "run"]
    with RunFolder.locked(Path("run")):
        refused = run_agl(*command, "--endpoint", server.url)
    assert (refused.returncode, "another run is using run" in refused.stderr) == (2, True)
    assert Path("run/run.json").exists()


def test_a_run_folder_from_a_later_release_is_refused(project, capsys):
    Path("run").mkdir()
    Path("run/run.json").write_text('{"format": 2}')
    assert main(["status", "run"]) == 2
    assert "format 2" in capsys.readouterr().err


def test_a_broken_plugin_is_reported_and_stops_nothing_else(install):
    install(
        "good",
        "bad = gone\ngood = good",
        "from agl.plugin import hookimpl\n"
        "@hookimpl\ndef agl_stores(): return {'paper': 'pathlib:Path', 'stone': 'gone:Store'}\n",
    )
    listed = run_agl("plugins", "--json")
    plugins = json.loads(listed.stdout)
    assert list(plugins)[:6] == ["adapter", "store", "engine", "device", "algorithm", "executor"]
    assert {"paper", "sqlite"} <= set(plugins["store"])
    assert ("'bad' is broken" in listed.stderr, "'stone' fails" in listed.stderr) == (True, True)


def test_the_core_and_the_plugin_list_import_nothing_heavy():
    program = (
        "import sys, agl._cli, agl.plugin; agl._contracts.registry.registry();"
        "print({'torch', 'transformers', 'langgraph', 'openai'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_the_dashboard_will_not_show_a_run_to_the_network_without_a_token(tmp_path):
    done = run_agl("ui", tmp_path, "--host", "0.0.0.0")
    assert done.returncode == 2 and "needs a token" in done.stderr
    assert "no such run" in run_agl("ui", tmp_path / "absent").stderr
