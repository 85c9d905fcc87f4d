"""docs/production.md, from a program's trace file to a report, on a scripted model server."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import services
from harness import ROOT, vllm_reply, write_jsonl
from test_docs import blocks

PROGRAM = """
import json, os, sys, urllib.request
messages = [{"role": "system", "content": "You work for a shop."}]
messages.append({"role": "user", "content": json.load(sys.stdin)["question"]})
refund = {"name": "refund", "description": "Sends a customer's money back."}
body = {"model": "small", "messages": messages, "tools": [{"type": "function", "function": refund}]}
url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
key = {"Authorization": "Bearer " + os.environ.get("OPENAI_API_KEY", "")}
request = urllib.request.Request(url, json.dumps(body).encode(), key)
reply = json.load(urllib.request.urlopen(request))
print(reply["choices"][0]["message"]["content"])
"""
LESSON, BETTER = "Say what happens <b>next</b>.", "Sorry. We will write tomorrow."


def model(body):
    first, last = (body["messages"][n]["content"] for n in (0, -1))
    if body["model"] == "small":
        return vllm_reply(body, BETTER if LESSON in first else "Sorry.")
    if "response_format" in body:
        return vllm_reply(body, json.dumps({"better": "AB"[BETTER in last.split("Answer B")[1]]}))
    return vllm_reply(body, LESSON if "what happens next" in last else "Be good.")


@pytest.mark.slow
def test_the_page_takes_a_program_from_its_traces_to_a_report(server, tmp_path):
    follow_the_page(Path(sys.executable).parent, server, tmp_path)


def follow_the_page(scripts, server, tmp_path):
    """With the `agl` in the folder `scripts`."""
    page, port, server.script = ROOT / "docs/production.md", services.free_port(), model
    (tmp_path / "agent.py").write_text(PROGRAM)
    asked = ([{"role": "user", "content": f"Where is parcel {n}?"}] for n in range(20))
    calls = [{"request": {"messages": each}, "response": "Sorry."} for each in asked]
    write_jsonl(tmp_path / "traces.jsonl", calls)
    env = {"AGENT": shlex.join([sys.executable, "-S", "agent.py"]), "URL": server.url}
    env |= {"MODEL": "small", "JUDGE": "large"}
    env["PATH"] = f"{scripts}{os.pathsep}{os.environ['PATH']}"

    def run(script, **more):
        variables = os.environ | env | more
        done = subprocess.run(
            ["bash", "-ec", script], capture_output=True, text=True, cwd=tmp_path, env=variables
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    *steps, hosting = blocks(page, "sh")
    printed, won = run("".join(steps)), "referred by the judge: 4 wins, 0 ties, 0 losses"
    assert blocks(page, "text")[0] in printed and won in printed and "times as long" in printed
    assert (tmp_path / "tuned/lessons.txt").read_text().endswith(f"\n- {LESSON}\n")
    report = " ".join((tmp_path / "report.html").read_text().split())
    assert won in report and "times as long" in report and "<h2>Lessons</h2>" in report
    assert "Say what happens &lt;b&gt;next" in report and "--judge-model large" in report
    assert won in run(re.search(r"(?m)^  (agl eval .*)", printed)[1])  # the hint under "Next"
    command = ["bash", "-c", f"{hosting.strip()} --port {port}"]
    with services.Process(command, tmp_path / "host.log", port, cwd=tmp_path, env=os.environ | env):
        asking = """echo '{"question": "Hi"}' | $AGENT"""
        assert run(asking, OPENAI_BASE_URL=f"http://127.0.0.1:{port}/v1").strip() == BETTER
