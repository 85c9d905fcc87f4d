"""The manual's samples run, its commands and settings are real, and it names every setting."""

import json
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import services
import settings_tables
from harness import APART, ROOT, Stored, python_of, run_agl, vllm_reply, write_jsonl

import agl
from agl._cli.arguments import parse_arguments
from agl._cli.commands import _settings
from agl._contracts.options import options_of
from agl._contracts.registry import load_plugin, registry
from agl._training.options import CoreOptions
from agl_conformance._cli import _parser as conformance_parser

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"
RECOMMENDED = "Qwen/Qwen2.5-0.5B-Instruct"


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


def name_of(code):
    return found[1] if (found := re.match(r"# (\w+\.py)\n", code)) else None


def save_files(page, folder):
    for code in filter(name_of, blocks(page, "python")):
        (folder / name_of(code)).write_text(code)


def commands(text):
    """Each `agl` and `agl-conformance` command. Fails if the page shows one that it missed."""
    text = text.replace("\\\n", " ").replace("$MODEL", RECOMMENDED)
    shell = "".join(re.findall(r"(?ms)^```(?:sh|console)\n(.*?)^```", text))
    found = re.findall(r"(?m)^(?:\$ )?(agl(?:-conformance)? .*)", shell)
    # In any kind of block, however it is indented, and after a path, a variable or `&&`.
    code = "".join(re.findall(r"(?ms)^ *```[^\n]*\n(.*?)^ *```", text))
    code += "".join(re.findall(r"(?m)^ {4}.*\n", re.sub(r"(?ms)^ *```.*?^ *```", "", text)))
    shown = re.findall(r"(?m)(?:^|[$&|;]|=\S*) *(?:\S*/)?(agl(?:-conformance)? +[a-z].*)", code)
    assert shown == found, "start each command on its own line, in a sh or console block"
    return [shlex.split(line, comments=True) for line in found]


def adapter_of(code):
    return (name_of(code) or "").removesuffix("_agent.py").replace("_", "-")


SAMPLES = [
    pytest.param(
        page,
        code,
        id=f"{page.stem}-{name_of(code) or n}",
        marks=[pytest.mark.apart] * (adapter_of(code) in APART),
    )
    for page in PAGES
    if page != TUTORIAL  # which runs whole, below
    for n, code in enumerate(blocks(page, "python"))
]


@pytest.fixture
def folder(tmp_path, tiny, monkeypatch):
    """A new user's, in which the recommended model is a tiny one and training is short."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "agent", raising=False)  # another test's
    for part in ("train", "val"):
        write_jsonl(tmp_path / f"{part}.jsonl", [{"question": f"{part}: 2 + 2?", "answer": "4"}])
    start = agl.Trainer.__init__

    def shrunk(self, **settings):
        model = tiny if settings["model"] == RECOMMENDED else settings["model"]
        start(self, **{"adapters": []} | settings | {"model": model, "steps": 1, "max_tokens": 8})

    monkeypatch.setattr(agl.Trainer, "__init__", shrunk)
    return tmp_path


@pytest.mark.parametrize(("page", "code"), SAMPLES)
def test_a_python_sample_runs(page, code, folder, server, program, monkeypatch):
    save_files(page, folder)
    if "run_python" in code:
        program("bwrap")
    if not re.search(r"(?m)^(async def |def |)solve\b", code):
        (folder / "sample.py").write_text(code)
        runpy.run_path("sample.py")
        return
    adapter = (
        adapter_of(code)
        if adapter_of(code) in registry().targets["adapter"].keys() | APART
        else None
    )
    if adapter == "metagpt":
        (folder / "config").mkdir()
        llm = {"api_key": "not-a-key", "model": "gpt-4o-mini", "calc_usage": False}
        (folder / "config/config2.yaml").write_text(json.dumps({"llm": llm}))
        monkeypatch.setenv("METAGPT_PROJECT_ROOT", str(folder))
    server.script = lambda body: vllm_reply(body, "4")
    flags = ["--set", f"python={python_of(adapter)}", "--set", f"adapters={adapter or '[]'}"]
    flags += ["--data", "val.jsonl", "--model", "m", "--endpoint", server.url, "--run", "run"]
    done = run_agl("eval", f"{name_of(code)}:solve", "--json", *flags)
    assert done.returncode == 0 and json.loads(done.stdout)["mean_reward"] == 1, done.stderr
    assert not adapter or {call.agent for call in Stored("run").triplets} == {"answer"}


@pytest.mark.apart  # only for its time: it trains the real model
@pytest.mark.timeout(900)
def test_the_tutorial_goes_as_it_is_written(tmp_path):
    page, port = TUTORIAL, services.free_port()
    save_files(page, tmp_path)
    *training, hosting, asking, reporting = blocks(page, "sh")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    where = {"cwd": tmp_path, "env": os.environ | {"PATH": path}}

    def run(*command):
        done = subprocess.run(command, capture_output=True, text=True, **where)
        assert done.returncode == 0, done.stderr
        return done.stdout

    # A count of steps, since what fits in the page's minutes depends on the machine's load.
    script = re.sub(r"--minutes \d+", "--steps 8 --set tasks_per_step=4", "".join(training))
    printed = run("bash", "-ec", script)
    before, after = (
        float(re.search(rf"{when} +(\S+) on 40", printed)[1]) for when in ("before", "after")
    )
    assert after > before + 0.3
    assert blocks(page, "text")[0] in printed and "Hello from Boston, my parcel is late." in printed
    with services.Process(
        ["bash", "-c", f"{hosting.strip()} --port {port}"], tmp_path / "host.log", port, **where
    ):
        assert run("bash", "-c", asking.replace("4749", str(port))).startswith("Helsinki")
    run("bash", "-ec", reporting)
    assert f"{after:.3f}" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_its_commands_and_configs_are_accepted(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("algorithms", "examples"):  # whose configs a command may name
        (tmp_path / folder).symlink_to(ROOT / folder)
    save_files(page, tmp_path)
    for program, *arguments in commands(page.read_text()):
        if program == "agl-conformance":
            conformance_parser().parse_args(arguments)
            continue
        args = parse_arguments(arguments)
        if args.subcommand in ("train", "eval") and vars(args).get("algorithm") != "verl":
            agl.Trainer(**{"model": "remembered"} | _settings(args))
    for text in blocks(page, "yaml"):
        (tmp_path / "config.yaml").write_text(text)
        agl.Trainer(config=tmp_path / "config.yaml", model="m")


@pytest.mark.parametrize(
    "text",
    [
        "```bash\nagl status run\n```\n",
        "```\nagl status run\n```\n",
        "- Then:\n  ```sh\n  agl status run\n  ```\n",
        "Then:\n\n    agl status run\n",
        "```sh\ncd runs && agl status run\n```\n",
        "```sh\nAGL_TOKEN=x .venv/bin/agl status run\n```\n",
    ],
)
def test_a_command_that_would_go_unchecked_fails_its_page(text):
    assert commands("```console\n$ agl status run\n```\n") == [["agl", "status", "run"]]
    with pytest.raises(AssertionError, match="start each command"):
        commands(text)


def test_the_tables_of_settings_are_current_and_name_every_one():
    page = (ROOT / "docs/settings.md").read_text()
    assert page == settings_tables.current(), "run python docs/settings_tables.py"
    kinds = ("engine", "algorithm")
    plugins = [load_plugin(kind, name) for kind in kinds for name in registry().targets[kind]]
    known = {key for kind in (CoreOptions, *map(options_of, plugins)) for key in kind.model_fields}
    assert known - set(re.findall(r"(?m)^\| `(\w+)`", page)) == set()
