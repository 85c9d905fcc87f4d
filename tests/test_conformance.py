"""Every plugin that we ship passes its suite."""

import contextlib
import json
import subprocess
from pathlib import Path

import pytest
import services
from frameworks_table import PAGE, REPORTS, row_start
from harness import APART, ROOT, python_of

from agl._contracts.registry import load_plugin, registry
from agl_conformance._cli import main

ADAPTERS = sorted(path.parent.name for path in ROOT.glob("adapters/*/pyproject.toml"))
ENVS = sorted(path.parent.name for path in ROOT.glob("environments/*/pyproject.toml"))
SLOW = ("ray", "mongodb", "postgresql", "http", "dpo", "sft")
OTHERS = [
    pytest.param(kind, name, marks=[pytest.mark.slow] * (name in SLOW))
    for kind, names in registry().targets.items()
    if kind in ("store", "engine", "device", "algorithm", "executor", "workspace")
    for name in sorted(names)
    if name not in ("https", "postgres", "mongodb+srv")  # the same classes under other schemes
    and name not in ("vllm", "tinker")  # their own tests start a server for them
] + [("sampler", "torch"), ("learner", "torch")]


def conform(kind, name, *flags, env=None):
    """In this process, which has the libraries loaded, unless it needs another environment."""
    REPORTS.mkdir(parents=True, exist_ok=True)
    report = REPORTS / f"{kind}-{name}.json"
    arguments = [kind, name, "--report", str(report), *flags]
    if env or name in APART:
        program = Path(python_of(name)).with_name("agl-conformance")
        subprocess.run([program, *arguments], env=env, check=True)
    else:
        assert main(arguments) == 0
    return json.loads(report.read_text())


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.apart] * (n in APART)) for n in ADAPTERS]
)
def test_an_adapter_conforms_as_the_docs_say(name):
    for kit in conform("adapter", name)["kits"]:
        assert row_start(name, kit) in PAGE.read_text(), "run python docs/frameworks_table.py"


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=pytest.mark.apart if n in APART else pytest.mark.slow) for n in ENVS],
)
def test_an_environment_conforms_as_the_docs_say(name):
    (kit,) = conform("environment", name)["kits"]
    assert row_start(f"--env {name}", kit) in PAGE.read_text(), "run docs/frameworks_table.py"


@pytest.mark.parametrize(("kind", "name"), OTHERS)
def test_any_other_plugin_conforms(kind, name, database, program, tmp_path):
    with contextlib.ExitStack() as stack:
        flags, env = [], None
        if kind == "device" and (missing := load_plugin(kind, name)().missing()):
            pytest.skip(f"no such hardware: {missing}")
        if name == "sandbox":
            program("bwrap")
        if name in ("postgresql", "mongodb"):
            flags = ["--set", f"url={database(name)[0]}"]
        elif name == "http":
            server = stack.enter_context(services.agl_server(tmp_path, token="s3cret"))
            flags, env = ["--set", f"url={server.url}"], services.with_token("s3cret")
        elif name == "ray":
            env = stack.enter_context(services.ray_cluster())
        (kit,) = conform(kind, name, *flags, env=env)["kits"]
    lacking = {rule["rule"] for rule in kit["rules"] if rule["status"] != "passed"}
    training = {"logprobs", "encoding", "image-training"}
    allowed = {
        "scripted": training,
        "endpoint": training,
        "inline": {"replacement", "isolation", "scaling"},
    }
    weights = {"agent-match", "learning", "returns", "resuming", "crashes"}
    allowed |= {"litellm": training | {"tokens"}, "apo": weights, "gepa": weights}
    allowed |= {"select": weights | {"steps"}, "sft": {"crashes"}}
    assert lacking == allowed.get(name, set())
