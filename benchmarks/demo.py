"""Run `make demo` afresh for each seed, and print its gain, time and memory as JSONL."""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]


def resident_bytes(process: psutil.Process) -> int:
    """Of the process and all below it. Pages that they share count more than once."""
    total = 0
    with contextlib.suppress(psutil.NoSuchProcess):
        for member in (process, *process.children(recursive=True)):
            total += member.memory_info().rss
    return total


def measure(seed: int, run: Path) -> dict[str, float]:
    started, peak = time.monotonic(), 0
    command = ["make", "demo", f"SEED={seed}", f"RUN={run}"]
    with subprocess.Popen(command, cwd=ROOT, stdout=sys.stderr) as make:
        watched = psutil.Process(make.pid)
        while make.poll() is None:
            peak = max(peak, resident_bytes(watched))
            time.sleep(0.2)
    if make.returncode:
        sys.exit(f"make demo failed for seed {seed}")
    seconds = time.monotonic() - started
    status = subprocess.check_output([sys.executable, "-m", "agl", "status", run, "--json"])
    first, *_, last = json.loads(status)["validation"]
    return {
        "seed": seed,
        "before": first["mean_reward"],
        "after": last["mean_reward"],
        "seconds": round(seconds),
        "peak_gb": round(peak / 1e9, 2),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", type=int, nargs="*", default=[0, 1, 2])
    for seed in parser.parse_args().seeds:
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps(measure(seed, Path(folder) / "run")), flush=True)
