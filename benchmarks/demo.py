"""Run `make demo`'s job afresh for each seed, and print its gain, time and memory."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from measuring import ROOT, checked_out, model_work, watched


def measure(seed: int, device: str, root: Path, env: dict[str, str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "run")
        flags = ["--seed", seed, "--run", run, "--device", device]
        done = watched([sys.executable, root / "examples/sql/train.py", *flags], **env)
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
    parser.add_argument("--device", default="auto")
    parser.add_argument("--against", metavar="COMMIT", help="run its demo too, in turn")
    parser.add_argument("--busy", action="store_true", help="run it beside a busy process too")
    parser.add_argument("--json", action="store_true", help="a line for each seed, as without it")
    args = parser.parse_args()
    for seed in args.seeds:
        figures = measure(seed, args.device, ROOT, {})
        if args.against:
            with checked_out(args.against) as tree:
                theirs = measure(seed, args.device, *tree)
            figures |= {
                "against": theirs,
                "speedup": round(theirs["seconds"] / figures["seconds"], 2),
            }
        if args.busy:
            with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
                try:
                    beside = measure(seed, args.device, ROOT, {})
                finally:
                    other.kill()
            figures |= {
                "busy": beside,
                "slowdown": round(beside["seconds"] / figures["seconds"], 2),
            }
        print(json.dumps(figures), flush=True)
