"""`make gpu-check` at a small size, where nothing is installed but torch and transformers."""

import os
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

import pytest
from harness import ROOT
from packaging.requirements import Requirement


def files_of(names):
    """The top-level files and folders of these distributions, and of all that they need."""
    waiting, seen = list(names), set()
    while waiting:
        if (found := metadata.distribution(waiting.pop())).name not in seen:
            seen.add(found.name)
            needs = map(Requirement, found.requires or ())
            waiting += [n.name for n in needs if not n.marker or n.marker.evaluate({"extra": ""})]
            yield from {file.parts[0] for file in found.files} - {"..", "__pycache__"}


@pytest.mark.slow
def test_it_needs_only_torch_and_transformers(tmp_path):
    (site := tmp_path / "site").mkdir()
    # Older releases of transformers come without pydantic.
    for name in {n for n in files_of(["torch", "transformers"]) if not n.startswith("pydantic")}:
        (site / name).symlink_to(Path(sysconfig.get_path("purelib"), name))
    report, python = tmp_path / "report.md", f"CHECK_PYTHON={sys.executable} -S"
    command = ["make", "gpu-check", "DEVICE=cpu", "SMALL=1", f"REPORT={report}", python]
    env = os.environ | {"PYTHONPATH": str(site)}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    text = report.read_text()
    assert text.count("| yes |") == 12 and "**no**" not in text
    assert "grpo_step.py --dtype=bfloat16" in text and "share_of_limit" in text
    assert "pydantic" in text and "peft is absent" in text
