"""The packages are one release, and nothing tells a user to fetch one of them from an index."""

import re
import tomllib

from harness import ROOT

VERSION = (ROOT / "release/VERSION").read_text().strip()
FOLDERS = [
    path.parent
    for path in (*ROOT.glob("[a-z]*/pyproject.toml"), *ROOT.glob("[a-z]*/*/pyproject.toml"))
    if path.parent.name != "plugin-template"  # a third party's, with a version of its own
]


def project_in(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text())


def requirements_in(folder):
    return project_in(folder)["tool"]["hatch"]["metadata"]["hooks"]["custom"]


def test_the_extras_reach_every_package_and_the_manual_lists_them():
    folders = {project_in(folder)["project"]["name"]: folder for folder in FOLDERS}
    extras = requirements_in(folders["agl"])["optional-dependencies"]
    reached = {"agl", *(name.partition("[")[0] for names in extras.values() for name in names)}
    for name in list(reached):
        reached.update(requirements_in(folders[name]).get("dependencies", []))
    assert set(folders) - reached == set()
    rows = re.findall(r"(?m)^\| (`.*?) \|", (ROOT / "docs/install.md").read_text())
    assert set(re.findall(r"`(.*?)`", "".join(rows))) == set(extras)


def test_the_changelog_has_a_section_for_this_version():
    assert re.search(r"(?m)^## (\d.*)", (ROOT / "CHANGELOG.md").read_text())[1] == VERSION


def test_no_page_or_message_installs_one_of_our_names_unpinned():
    files = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/*/*.md")]
    files += [path for folder in FOLDERS for path in folder.glob("src/**/*.py")]
    unpinned = re.compile(r"""pip install(?![^`\n]*pins\.txt)[^`\n]* ['"]?agl(?![\w/])""")
    assert unpinned.search("pip install --find-links dist 'agl[torch]'")
    assert [path for path in files if unpinned.search(path.read_text())] == []
