"""The committed packages install outside the checkout, and train there."""

import json
import re
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
import services
from harness import ROOT, SMOL, write_jsonl

pytestmark = [pytest.mark.install, pytest.mark.timeout(1200)]

FOLDERS = "core adapters/langgraph algorithms/rl backends/renderer backends/engine-torch"
PACKAGES = [ROOT / folder for folder in FOLDERS.split()]
AGENT = """
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph

model = ChatOpenAI()

def answer(state):
    return {"messages": [model.invoke(state["messages"])]}

graph = StateGraph(MessagesState).add_node(answer).add_edge(START, "answer").compile()

def solve(task):
    return -len(graph.invoke({"messages": [task["q"]]})["messages"][-1].text)
"""


def test_the_packages_install_elsewhere_from_wheels_and_from_git_and_train(tmp_path):
    def run(*command):
        return subprocess.check_output(command, cwd=tmp_path, text=True)

    pip, uv = ([sys.executable, "-m", name, "--quiet"] for name in ("pip", "uv"))
    run(*uv, "venv", "--python", sys.executable, "env")
    agl = tmp_path / "env/bin/agl"
    (torch,) = re.findall(r"^torch==.*", (ROOT / "requirements-dev.txt").read_text(), re.MULTILINE)
    run(*pip, "--python", "env", "install", "--no-deps", "--no-compile", torch)
    run(*pip, "wheel", "--no-deps", "--wheel-dir", "wheels", *PACKAGES)
    wheels = list((tmp_path / "wheels").iterdir())
    from_git = [f"git+{ROOT.as_uri()}#subdirectory={folder}" for folder in FOLDERS.split()]
    (tmp_path / "agent.py").write_text(AGENT)
    write_jsonl(tmp_path / "tasks.jsonl", [{"q": "Name a colour."}, {"q": "Name a fruit."}])
    # One environment for both, so that torch is installed and compiled to bytecode once.
    for name, requirements in {"wheel-run": wheels, "git-run": from_git}.items():
        run(*uv, "pip", "install", "--python", "env", torch, *requirements)
        train = f"train agent.py:solve --train tasks.jsonl --model {SMOL} --steps 1 --run {name}"
        run(agl, *train.split(), "--agent-match", "answer", "--set", "max_tokens=8")
        status = json.loads(run(agl, "status", name, "--json"))
        assert (status["step"], status["rollouts"]["succeeded"]) == (1, 16)
        assert status["metrics"]["grad_norm"] > 0
        command = [agl, "ui", name, "--port", port := services.free_port()]
        with services.Process(command, tmp_path / "ui.log", port, cwd=tmp_path) as ui:
            for file in ("", "app.js", "chart.js"):
                with urllib.request.urlopen(f"{ui.url}/ui/{file}") as response:
                    assert len(response.read()) > 100
        run(*uv, "pip", "uninstall", "--python", "env", *(w.name.split("-")[0] for w in wheels))
    shutil.rmtree(tmp_path / "env")  # over a gigabyte


def test_the_template_installs_outside_the_workspace_with_no_torch_and_conforms(tmp_path):
    def run(*command):
        return subprocess.check_output(command, cwd=project, text=True)

    project = shutil.copytree(ROOT / "examples/plugin-template", tmp_path / "project")
    uv, python = Path(sys.executable).with_name("uv"), tmp_path / "env/bin/python"
    run(uv, "venv", "--quiet", "--python", sys.executable, tmp_path / "env")
    run(
        uv,
        "pip",
        "install",
        "--quiet",
        "--python",
        python,
        ROOT / "core",
        ROOT / "conformance",
        ".[test]",
    )
    assert "torch" not in run(uv, "pip", "freeze", "--python", python)
    assert re.search(r"= 13 passed", run(python, "-m", "pytest"))


@pytest.mark.parametrize("adapter", sorted(path.name for path in ROOT.glob("adapters/*")))
def test_the_core_and_one_adapter_need_no_torch(adapter):
    folder = ROOT / "adapters" / adapter
    overrides = [f"--override={path}" for path in folder.glob("overrides.txt")]
    command = [Path(sys.executable).with_name("uv"), "pip", "compile", "--quiet", "-", *overrides]
    resolved = subprocess.check_output(command, input=f"{ROOT / 'core'}\n{folder}\n", text=True)
    names = re.findall(r"^([\w-]+)==", resolved, re.MULTILINE)
    assert "openai" in names and "torch" not in names
