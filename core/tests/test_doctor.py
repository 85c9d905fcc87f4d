import json
import shlex
import sys

from harness import ROOT, run_agl


def test_a_whole_installation_has_nothing_to_mend():
    done = run_agl("doctor")
    assert done.returncode == 0
    assert "works as cpu" in done.stdout and done.stdout.endswith("Nothing to mend.\n")


def test_each_gap_comes_with_its_command(install):
    install("crewai")
    install("cracked", "cracked = gone")
    install(
        "quantum",
        "quantum = quantum",
        "from agl.plugin import hookimpl\n"
        "@hookimpl\ndef agl_devices(): return {'qpu': 'quantum:QPU'}\n"
        "class QPU:\n    def missing(self): return 'install the cryostat driver'\n",
    )
    done = run_agl("doctor", "--json")
    report = json.loads(done.stdout)
    assert done.returncode == 1
    assert report["frameworks"]["crewai"] == "1, no adapter"
    assert report["devices"]["qpu"] == "not available: install the cryostat driver"
    pip = [sys.executable, "-m", "pip", "install"]
    assert [(shlex.split(gap["fix"]), gap["broken"]) for gap in report["gaps"]] == [
        ([*pip, str(ROOT / "adapters/crewai")], False),
        ([*pip, "cracked==1"], True),
    ]
