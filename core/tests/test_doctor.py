import json
import os
import shlex
import sys

from harness import ROOT, run_agl


def install(folder, name, entry_points=""):
    (info := folder / f"{name}-1.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[agl]\n{entry_points}")


def test_a_whole_installation_has_nothing_to_mend():
    done = run_agl("doctor")
    assert done.returncode == 0
    assert "works as cpu" in done.stdout and done.stdout.endswith("Nothing to mend.\n")


def test_each_gap_comes_with_its_command(tmp_path):
    install(tmp_path, "crewai")
    install(tmp_path, "cracked", "cracked = gone")
    install(tmp_path, "quantum", "quantum = quantum")
    (tmp_path / "quantum.py").write_text(
        "from agl.plugin import hookimpl\n"
        "@hookimpl\ndef agl_devices(): return {'qpu': 'quantum:QPU'}\n"
        "class QPU:\n    def missing(self): return 'install the cryostat driver'\n"
    )
    done = run_agl("doctor", "--json", env=os.environ | {"PYTHONPATH": str(tmp_path)})
    report = json.loads(done.stdout)
    assert done.returncode == 1
    assert report["frameworks"]["crewai"] == "1, no adapter"
    assert report["devices"]["qpu"] == "not available: install the cryostat driver"
    pip = [sys.executable, "-m", "pip", "install"]
    assert [(shlex.split(gap["fix"]), gap["broken"]) for gap in report["gaps"]] == [
        ([*pip, str(ROOT / "adapters/crewai")], False),
        ([*pip, "cracked"], True),
    ]
