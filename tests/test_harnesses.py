"""Codex CLI, Claude Code and Vercel's AI SDK, unchanged, against scripted replies.

Each runs in the sandbox, so it can reach the gateway and nothing else.
"""

import json
import os
import re
import shutil

import pytest
from harness import ROOT, Stored, evaluate, run_agl, vllm_reply, write_jsonl
from test_docs import blocks, commands

pytestmark = pytest.mark.apart
MODULES = ROOT / ".envs/harnesses/node_modules"
PAGE = ROOT / "docs/coding-agents.md"
STEPS = ["cat seed.txt > a.txt; echo first-$((1 + 1))", "cp a.txt b.txt; echo second-$((2 + 2))"]
TASK = {"prompt": "Copy it twice.", "files": {"seed.txt": "7"}, "check": "grep -q 7 b.txt"}


@pytest.fixture(autouse=True)
def installed(program, monkeypatch):
    program("bwrap")
    assert MODULES.exists(), "run make envs"
    monkeypatch.setenv("PATH", f"{MODULES / '.bin'}{os.pathsep}{os.environ['PATH']}")


def calling(*calls):
    """Makes these calls, one in each turn, and then says Done."""

    def script(body):
        turn = sum(message["role"] == "tool" for message in body["messages"])
        if turn == len(calls):
            return vllm_reply(body, "Done.")
        name, arguments = calls[turn]
        assert name in [tool["function"]["name"] for tool in body["tools"]]
        function = {"name": name, "arguments": json.dumps(arguments)}
        call = {"id": f"call_{turn}", "type": "function", "function": function}
        return vllm_reply(body, f"Step {turn}.", [call])

    return script


def expect_recorded(stored, server, calls):
    assert stored.rollouts[0].reward == 1, stored.rollouts[0].error
    assert len(stored.triplets) == len(server.bodies) == calls + 1
    for triplet, body in zip(stored.triplets, server.bodies, strict=True):
        sampled = server.script(body)
        assert triplet.prompt_ids == sampled["prompt_token_ids"]
        assert triplet.response_ids == sampled["choices"][0]["token_ids"]
    history = server.bodies[-1]["messages"]
    results = json.dumps([message for message in history if message["role"] == "tool"])
    assert re.findall(r"first-2|second-4", results) == ["first-2", "second-4"]
    # Each reply comes back as it was sampled, or its tokens could not continue.
    said = [message for message in history if message["role"] == "assistant"]
    for message, body in zip(said, server.bodies[:-1], strict=True):
        sampled = server.script(body)["choices"][0]["message"]
        (call,), (wanted,) = message["tool_calls"], sampled["tool_calls"]
        assert message["content"] == sampled["content"]
        assert call["function"]["name"] == wanted["function"]["name"]
        assert json.loads(call["function"]["arguments"]) == json.loads(
            wanted["function"]["arguments"]
        )


def in_javascript(command):
    return {"input": f"text(await tools.exec_command({json.dumps({'cmd': command})}))"}


BASH = [("Bash", {"command": step}) for step in STEPS]


@pytest.mark.parametrize(
    ("config", "flags", "calls"),
    [
        ("codex.yaml", "", [("exec", in_javascript(step)) for step in STEPS]),
        (
            "codex.yaml",
            "--model other",
            [("goals__get_goal", {}), *(("exec_command", {"cmd": step}) for step in STEPS)],
        ),
        ("claude.yaml", "", [("ToolSearch", {"query": "select:NotebookEdit"}), *BASH]),
        ("claude_small.yaml", "", BASH),
    ],
    ids=["codex", "codex-other-model", "claude", "claude-small"],
)
def test_a_harness_works_as_its_page_says(config, flags, calls, server, tmp_path):
    shutil.copytree(ROOT / "examples/coding", tmp_path / "examples/coding")
    path = tmp_path / "examples/coding" / config
    path.write_text(path.read_text() + f"  {flags}\n")
    write_jsonl(tmp_path / "tasks.jsonl", [TASK])
    server.script = calling(*calls)
    (shown,) = [each for each in commands(PAGE.read_text()) if f"examples/coding/{config}" in each]
    given = [f for name in ("--config", "--reward") for f in (name, shown[shown.index(name) + 1])]
    given += ["--data", "tasks.jsonl", "--model", "m", "--endpoint", server.url, "--run", "run"]
    done = run_agl("eval", *given, "--attempts", 1, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    expect_recorded(Stored(tmp_path / "run"), server, len(calls))
    if config == "claude.yaml":
        offered = [[t["function"]["name"] for t in body["tools"]] for body in server.bodies]
        assert set(offered[1]) - set(offered[0]) == {"NotebookEdit"}
        assert "max_tokens" not in server.bodies[0]


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_a_vercel_program_works_in_its_default_form(provider, server, tmp_path):
    (source,) = blocks(PAGE, "js")
    (tmp_path / "node_modules").symlink_to(MODULES)
    (tmp_path / "agent.mjs").write_text(source.replace("openai", provider))
    server.script = calling(*(("shell", {"command": step}) for step in STEPS))
    stored = evaluate(
        None,
        server,
        tmp_path,
        [TASK],
        command=f"node {tmp_path}/agent.mjs",
        reward=f"{ROOT}/examples/coding/reward.py:score",
        workspace_reads=[str(tmp_path / "node_modules")],
        attempts=1,
    )
    expect_recorded(stored, server, 2)
