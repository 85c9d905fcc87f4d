"""Every plugin that we ship passes its suite."""

import json
import subprocess
from pathlib import Path

import pytest
from frameworks_table import PAGE, REPORTS, row_start
from harness import APART, ROOT, python_of

from agl._plugins import registry

ADAPTERS = sorted(path.parent.name for path in ROOT.glob("adapters/*/pyproject.toml"))
OTHERS = [
    (kind, name)
    for kind, names in registry().targets.items()
    if kind != "adapter"
    for name in sorted(names)
]


def conform(kind, name):
    REPORTS.mkdir(parents=True, exist_ok=True)
    program = Path(python_of(name)).with_name("agl-conformance")
    report = REPORTS / f"{kind}-{name}.json"
    done = subprocess.run([program, kind, name, "--report", report], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(report.read_text())


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.apart] * (n in APART)) for n in ADAPTERS]
)
def test_an_adapter_conforms_as_the_docs_say(name):
    for kit in conform("adapter", name)["kits"]:
        assert row_start(name, kit) in PAGE.read_text(), "run python docs/frameworks_table.py"


@pytest.mark.parametrize(("kind", "name"), OTHERS)
def test_any_other_plugin_conforms(kind, name):
    (kit,) = conform(kind, name)["kits"]
    lacking = {rule["rule"] for rule in kit["rules"] if rule["status"] != "passed"}
    training = {"logprobs", "update", "versions", "reference", "checkpoints", "export"}
    allowed = {"scripted": training, "endpoint": training, "inline": {"replacement"}}
    assert lacking == allowed.get(name, set())
