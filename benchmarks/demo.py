"""Run `make demo` afresh for each seed, and print its gain, time and memory as JSONL."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import model_work, watched


def measure(seed: int, run: Path) -> dict[str, float]:
    done = watched(["make", "demo", f"SEED={seed}", f"RUN={run}"])
    status = subprocess.check_output([sys.executable, "-m", "agl", "status", run, "--json"])
    first, *_, last = json.loads(status)["validation"]
    return {
        "seed": seed,
        "before": first["mean_reward"],
        "after": last["mean_reward"],
        "seconds": round(done.seconds),
        "peak_gb": done.peak_gb,
        "outside_model": round(1 - model_work(run)[0] / done.seconds, 3),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", type=int, nargs="*", default=[0, 1, 2])
    for seed in parser.parse_args().seeds:
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps(measure(seed, Path(folder) / "run")), flush=True)
