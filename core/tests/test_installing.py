"""No hint sends pip to an index for one of our names."""

import json
import re
import shlex
import sys
import tomllib
from importlib import metadata

import pytest
from harness import ROOT, agent_file, run_agl, write_jsonl

from agl._contracts.installing import PACKAGES, install_command

PIN = "agl-renderer==7.0+local"
GIT = {"url": "https://example.com/agl", "vcs_info": {"commit_id": "abc"}, "subdirectory": "core"}


@pytest.mark.parametrize(
    ("origin", "arguments"),
    [
        (GIT, ["git+https://example.com/agl@abc#subdirectory=backends/renderer"]),
        ({"url": (ROOT / "core").as_uri(), "dir_info": {}}, [str(ROOT / "backends/renderer")]),
        ({"url": "file:///gone/core", "dir_info": {}}, ["--find-links", "FOLDER_OF_WHEELS", PIN]),
        (
            {"url": (ROOT / "LICENSE").as_uri(), "archive_info": {}},
            ["--find-links", str(ROOT), PIN],
        ),
        (None, ["--find-links", "FOLDER_OF_WHEELS", PIN]),
    ],
    ids=["git", "checkout", "removed checkout", "wheel by path", "wheel by name"],
)
def test_a_missing_package_comes_from_where_the_core_did(origin, arguments, tmp_path, monkeypatch):
    (tmp_path / "METADATA").write_text("Name: agl-core\nVersion: 7.0+local\n")
    if origin:
        (tmp_path / "direct_url.json").write_text(json.dumps(origin))
    monkeypatch.setattr(metadata, "distribution", lambda _: metadata.PathDistribution(tmp_path))
    command = shlex.split(install_command("agl-renderer"))
    assert command == [sys.executable, "-m", "pip", "install", *arguments]


@pytest.mark.parametrize("packages", sorted(set(PACKAGES.values())), ids=lambda each: each[-1])
def test_a_hint_names_all_of_ours_that_its_packages_need(packages):
    for name, folder in zip(packages, shlex.split(install_command(*packages))[4:], strict=True):
        project = tomllib.loads((ROOT / folder / "pyproject.toml").read_text())
        needed = project["tool"]["hatch"]["metadata"]["hooks"]["custom"]["dependencies"]
        assert project["project"]["name"] == name
        assert {each for each in needed if re.match("agl-", each)} <= {"agl-core", *packages}


def test_an_agents_environment_without_agl_gets_its_command(tmp_path):
    (python := tmp_path / "python").write_text(f'#!/bin/sh\nexec {sys.executable} -S "$@"\n')
    python.chmod(0o755)
    agent_file(tmp_path, "def solve(task): return 1")
    flags = ["--train", write_jsonl(tmp_path / "tasks.jsonl", [{}]), "--set", f"python={python}"]
    done = run_agl("train", "agent.py:solve", *flags, "--model", "m", "--dry-run", cwd=tmp_path)
    assert f"pip --python {python} install {ROOT / 'core'}" in done.stderr
