"""`--env mcp`, on real servers of the official package."""

import json
import os
import random
import re
import runpy
import shlex
import subprocess
import sys

import pytest
import services
from harness import AGL, ROOT, Stored, has_ended, run_agl, vllm_reply, wait_until, write_jsonl

import agl
from agl_environment_mcp._servers import servers_named

SERVER = """
import os, sys, time
from pathlib import Path
from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("s", instructions="Be careful.")
Path(__file__).with_name(f"{os.getpid()}.pid").touch()

@server.tool()
def act(how: str) -> str:
    if how == "fail":
        raise ToolError("out of stock")
    if how == "die":
        os._exit(1)
    if how == "hang":
        Path(__file__).with_name("hanging").touch()
        time.sleep(600)
    task = Path(os.environ["AGL_ROLLOUT_DIR"], "task.json").read_text()
    return os.environ.get("COLOR", "") + task

@server.tool(name="admin.reset")
def reset() -> str:
    return "reset"

server.run()
"""


@pytest.fixture
def command(tmp_path):
    (tmp_path / "server.py").write_text(SERVER)
    return shlex.join([sys.executable, str(tmp_path / "server.py")])


def calling(body):
    """Makes the calls that the question lists, and then repeats their results."""
    last = body["messages"][-1]
    if last["role"] == "tool":
        return vllm_reply(body, "Done.")
    functions = [{"name": name, "arguments": text} for name, text in json.loads(last["content"])]
    calls = [{"id": f"c{n}", "type": "function", "function": f} for n, f in enumerate(functions)]
    return vllm_reply(body, "", calls)


def asking(*calls):
    return {"question": json.dumps(calls)}


def play(name, server, tmp_path, tasks, args=None, **settings):
    """Returns what the tools answered in each rollout that was scored, and the stored run."""
    server.script, seen = calling, []

    def reward(task, episode):
        with pytest.raises(agl.UsageError, match="must be `async def`"):
            episode.call_tool("act")
        seen.append([each["content"] for each in episode.messages if each["role"] == "tool"])
        return float(episode.answer == "Done.")

    settings |= {"model": "m", "endpoint": server.url, "run": tmp_path / "run", "adapters": []}
    trainer = agl.Trainer(env=f"mcp:{name}", env_args=args or {}, reward=reward, **settings)
    trainer.evaluate(dataset=tasks)
    return seen, Stored(tmp_path / "run")


def all_ended(folder):
    return all(has_ended(int(path.stem)) for path in folder.glob("*.pid"))


@pytest.mark.slow
def test_errors_are_observations_but_a_server_that_dies_fails_the_rollout(
    command, server, tmp_path
):
    calls = [("act", '{"how": "fail"}'), ("act", "{}"), ("admin_reset", "{}"), ("act", "[1]")]
    tasks = [asking(*calls, ("act", '{"how": "look"}')), asking(("act", '{"how": "die"}'))]
    (seen,), stored = play(command, server, tmp_path, tasks, {"tools": "act"})
    failed, invalid, hidden, malformed, task = seen
    assert "out of stock" in failed and "Field required" in invalid
    assert "no tool 'admin_reset'" in hidden and "JSON object" in malformed
    assert json.loads(task) == tasks[0]
    assert [each.reward for each in stored.rollouts] == [1, None]
    assert "server ended while it ran act" in stored.rollouts[1].error
    assert server.bodies[0]["messages"][0] == {"role": "system", "content": "Be careful."}
    assert [tool["function"]["name"] for tool in server.bodies[0]["tools"]] == ["act"]
    assert sum(span.kind == "tool" for span in stored.spans[0]) == 3
    assert len(list(tmp_path.glob("*.pid"))) == 3 and all_ended(tmp_path)


@pytest.mark.slow
def test_a_config_joins_servers_and_tells_their_tools_apart(command, server, tmp_path, monkeypatch):
    monkeypatch.setenv("MINE", "red")
    program, *args = shlex.split(command)
    entry = {"command": program, "args": args}
    servers = {
        "a": entry | {"env": {"COLOR": "${MINE}"}},
        "off": {"command": "x", "disabled": True},
    }
    servers["b"] = entry | {"env": {"COLOR": "${UNSET:-blue}"}}
    (config := tmp_path / "my tools.json").write_text(
        json.dumps({"mcpServers": servers}), encoding="utf-8-sig"
    )
    task = asking(("a_act", '{"how": ""}'), ("b_act", '{"how": ""}'))
    (seen,), _ = play(config, server, tmp_path, [task])
    assert [text.partition("{")[0] for text in seen] == ["red", "blue"]


@pytest.mark.slow
def test_a_busy_server_does_not_outlive_a_run_that_is_killed(command, server, tmp_path):
    server.script = calling
    write_jsonl(tmp_path / "tasks.jsonl", [asking(("act", '{"how": "hang"}'))])
    (tmp_path / "reward.py").write_text("def score(task, episode): return 1")
    flags = ["--env", f"mcp:{command}", "--reward", "reward.py:score", "--data", "tasks.jsonl"]
    flags += ["--model", "m", "--endpoint", server.url, "--set", "adapters=[]", "--run", "run"]
    env = {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([*AGL, "eval", *flags], cwd=tmp_path, env=os.environ | env) as run:
        try:
            wait_until((tmp_path / "hanging").exists)
            assert not all_ended(tmp_path)
        finally:
            run.kill()
    wait_until(lambda: all_ended(tmp_path), 20)


@pytest.mark.slow
def test_the_shop_keeps_sessions_apart_and_its_customer_is_not_trained(server, tmp_path):
    def script(body):
        first, *_, last = body["messages"]
        if first["content"].startswith("You are a customer"):
            return vllm_reply(body, re.search(r"is (\d+)", first["content"])[1])
        if not last["content"].isdigit():
            return vllm_reply(body, "Which order?")
        function = {"name": "cancel", "arguments": json.dumps({"order": int(last["content"])})}
        return vllm_reply(body, "", [{"id": "c", "type": "function", "function": function}])

    shop, port, server.script = ROOT / "examples/shop", services.free_port(), script
    tasks = list(runpy.run_path(shop / "tasks.py")["generate"](random.Random(0)))
    tasks = [task for task in tasks if "my order" in task["question"]][:10]
    flags = ["--env", f"mcp:http://127.0.0.1:{port}/mcp", "--reward", f"{shop}/reward.py:score"]
    flags += ["--data", write_jsonl(tmp_path / "tasks.jsonl", tasks * 2), "--run", tmp_path / "run"]
    flags += ["--set", "env_args.user_turns=2", "--set", "adapters=[]"]
    with services.Process([sys.executable, shop / "server.py", str(port)], tmp_path / "log", port):
        done = run_agl("eval", *flags, "--model", "m", "--endpoint", server.url)
    stored = Stored(tmp_path / "run")
    wanted = [float("cancelled" in task["changes"].values()) for task in tasks * 2]
    assert [each.reward for each in stored.rollouts] == wanted and 0 < sum(wanted) < 20, done.stderr
    assert {each.agent for each in stored.triplets} == {"assistant"}
    assert (len(stored.triplets), len(server.bodies)) == (60, 80)


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("no-such-program", {}, "does not start.*No such file"),
        (f"{sys.executable} -c 'import missing_module'", {}, "No module named 'missing_module'"),
        ("python ${NOT_SET}", {}, "variable NOT_SET"),
        ("python 'server.py", {}, "No closing quotation"),
        ("missing.json", {}, "missing.json: cannot be read"),
        ("python server.py", {"tool": "a"}, "env_args.tool: did you mean 'tools'"),
    ],
)
def test_a_server_that_cannot_be_used_stops_the_run_at_once(name, args, message, server, tmp_path):
    with pytest.raises(agl.UsageError, match=message):
        play(name, server, tmp_path, [asking()], args)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ([], "lists no server"),
        ({"servers": {"a": {}}}, "a `command` or a `url`"),
        ({"mcpServers": {"a": {"command": "x", "args": "y"}}}, "a.args: Input should be"),
    ],
)
def test_a_bad_config_is_refused_with_its_place(config, message, tmp_path):
    (tmp_path / "mcp.json").write_text(json.dumps(config))
    with pytest.raises(agl.UsageError, match=message):
        servers_named(str(tmp_path / "mcp.json"))
