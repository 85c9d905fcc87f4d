"""The packages install outside the checkout as docs/install.md says, and the tutorials run there.

The install from git takes the committed tree.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import urllib.request
import zipfile
from pathlib import Path

import pytest
import services
from harness import ROOT, write_jsonl
from test_docs import TUTORIAL, blocks, save_files
from test_packaging import FOLDERS, VERSION
from test_production import follow_the_page

pytestmark = [pytest.mark.install, pytest.mark.timeout(1200)]

PIN = f"{VERSION}+local"
# What `agl[torch,langgraph]` brings.
NAMES = "core command-import command-report command-tasks algorithm-apo algorithm-rl renderer"
NAMES = [f"agl-{name}" for name in f"{NAMES} engine-torch device-cuda adapter-langgraph".split()]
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


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run(["make", "wheels", f"WHEELS={folder}"], cwd=ROOT, check=True)
    return folder


def decoy_index(folder):
    """An index that has each of our names, at our own version and at a higher one."""
    for name in ("agl", *NAMES):
        (folder / name).mkdir(parents=True)
        for version in (VERSION, "99"):
            stem = f"{name.replace('-', '_')}-{version}"
            with zipfile.ZipFile(folder / name / f"{stem}-1-py3-none-any.whl", "w") as wheel:
                about = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
                wheel.writestr(f"{stem}.dist-info/METADATA", about)
                wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\n")
        links = (f'<a href="{each.name}">.</a>' for each in list((folder / name).iterdir()))
        (folder / name / "index.html").write_text("".join(links))
    return folder.as_uri()


class Installation:
    """An environment that has the other libraries already: uv installs those far faster."""

    def __init__(self, folder, dist):
        self.folder, self.scripts = folder, folder / "env/bin"
        self.variables = os.environ | {"PATH": f"{self.scripts}{os.pathsep}{os.environ['PATH']}"}
        self.variables.pop("PYTHONDONTWRITEBYTECODE", None)  # or each run compiles torch again
        self.uv = f"{sys.executable} -m uv --quiet"
        torch = re.search(r"(?m)^torch==.*", (ROOT / "requirements-dev.txt").read_text())[0]
        (folder / "dist").symlink_to(dist)
        wheels = " ".join(f"dist/{name.replace('-', '_')}-*.whl" for name in NAMES)
        self.run(f"{self.uv} venv --python {sys.executable} env")
        self.run(f"{sys.executable} -m pip --python env install --no-deps --no-compile {torch}")
        self.run(f"{self.uv} pip install --python env pip {torch} {wheels}")

    def run(self, script, cwd=None, code=0):
        where = {"cwd": cwd or self.folder, "env": self.variables}
        done = subprocess.run(["bash", "-ec", script], capture_output=True, text=True, **where)
        assert done.returncode == code, done.stdout + done.stderr
        return done.stderr if code else done.stdout

    def remove(self, *names):
        self.run(f"{self.uv} pip uninstall --python env {' '.join(names)}")

    def ours(self):
        listed = json.loads(self.run(f"{sys.executable} -m uv pip list -p env --format json"))
        return {each["name"]: each["version"] for each in listed if each["name"].startswith("agl")}


def follow_the_tutorial(installed, folder, tiny):
    """On a tiny model, for one step. tests/test_docs.py runs it on the real one."""
    save_files(TUTORIAL, folder)
    *training, _, _, reporting = blocks(TUTORIAL, "sh")
    script = re.sub(r"MODEL=\S+", f"MODEL={tiny}", "".join([*training, reporting]))
    printed = installed.run(re.sub(r"--minutes \d+", "--steps 1", script), folder)
    assert blocks(TUTORIAL, "text")[0] in printed and "Hello from Boston" in printed
    assert re.search(r"after +0.000 on 40 tasks", printed)
    assert "reward.py:score" in (folder / "report.html").read_text()


def train_a_graph(installed, folder, tiny):
    """The tiny model earns nothing in the tutorial, so that takes no gradient step. This does."""
    (folder / "agent.py").write_text(AGENT)
    write_jsonl(folder / "tasks.jsonl", [{"q": "Name a colour."}, {"q": "Name a fruit."}])
    train = f"agl train agent.py:solve --train tasks.jsonl --model {tiny} --steps 1 --run graph"
    installed.run(f"{train} --agent-match answer --set max_tokens=16", folder)
    status = json.loads(installed.run("agl status graph --json", folder))
    assert status["step"] == 1 and status["metrics"]["grad_norm"] > 0
    command = [installed.scripts / "agl", "ui", "graph", "--port", port := services.free_port()]
    with services.Process(command, folder / "ui.log", port, cwd=folder) as ui:
        for file in ("", "app.js", "chart.js"):
            with urllib.request.urlopen(f"{ui.url}/ui/{file}") as response:
                assert len(response.read()) > 100


def test_both_tutorials_reach_their_reports_from_wheels_and_from_git(dist, tiny, server, tmp_path):
    # One test and one environment for both, so that torch is installed and compiled once.
    installed, decoys = Installation(tmp_path, dist), decoy_index(tmp_path / "index")
    from_wheels, from_git = map(str.strip, blocks(ROOT / "docs/install.md", "sh"))
    unpinned = f"pip install --dry-run --find-links dist --index-url {decoys} agl"
    assert "Would install agl-99" in installed.run(unpinned)
    ways = {
        "wheels": (from_wheels, f"--index-url {decoys}", ["agl", *NAMES]),
        "git": (f"URL={ROOT.as_uri()}\n{from_git}", f"--extra-index-url {decoys}", NAMES),
    }
    for way, (command, index, names) in ways.items():
        installed.remove(*installed.ours())
        installed.run(f"{command} {index}")
        installed.remove("agl-command-report")  # and the error's hint brings it back
        hint = installed.run("agl report run out.html", code=2).partition(" with: ")[2].strip()
        installed.run(f"{hint.replace('FOLDER_OF_WHEELS', 'dist')} {index}")
        assert installed.ours() == dict.fromkeys(names, PIN)
        first, second = (tmp_path / f"{way}-{number}" for number in (1, 2))
        first.mkdir(), second.mkdir()
        follow_the_tutorial(installed, first, tiny)
        follow_the_page(installed.scripts, server, second)
    train_a_graph(installed, first, tiny)
    shutil.rmtree(tmp_path / "env")  # over a gigabyte


SDISTS = """
import shutil, sys
from hatchling.builders.sdist import SdistBuilder
for folder in sys.argv[1:]:
    shutil.unpack_archive(next(SdistBuilder(folder).build(directory="sdists")), "sources")
"""


def test_every_wheel_pins_ours_and_is_the_same_from_its_sdist(dist, tmp_path):
    python = ROOT / ".envs/build/bin/python"
    subprocess.run([python, "-c", SDISTS, *FOLDERS], cwd=tmp_path, check=True)
    again = [python, ROOT / "release/wheels.py", tmp_path, *(tmp_path / "sources").iterdir()]
    subprocess.run(again, check=True)
    wheels = sorted(dist.glob(f"*-{PIN}-*.whl"))
    assert len(wheels) == len(FOLDERS)
    for wheel in wheels:
        assert (tmp_path / wheel.name).read_bytes() == wheel.read_bytes(), wheel.name
        name = wheel.name.partition("-")[0]
        about = zipfile.Path(wheel, f"{name}-{PIN}.dist-info/METADATA").read_text()
        pins = re.findall(r"(?m)^Requires-Dist: agl-[\w\[\]-]+([^;\n]*)", about)
        assert set(pins) == (set() if name == "agl_core" else {f"=={PIN}"}), wheel.name


def test_the_template_installs_outside_the_workspace_with_no_torch_and_conforms(tmp_path):
    def run(*command):
        return subprocess.check_output(command, cwd=project, text=True)

    project = shutil.copytree(ROOT / "examples/plugin-template", tmp_path / "project")
    uv, python = Path(sys.executable).with_name("uv"), tmp_path / "env/bin/python"
    run(uv, "venv", "--quiet", "--python", sys.executable, tmp_path / "env")
    in_place = ["-e", ROOT / "core", "-e", ROOT / "conformance"]
    run(uv, "pip", "install", "--quiet", "--python", python, *in_place, ".[test]")
    assert re.search(rf"agl-conformance +{re.escape(PIN)}", run(uv, "pip", "list", "-p", python))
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
