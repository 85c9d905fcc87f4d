"""Train the charts example for each seed, and score it again with the charts shuffled."""

import argparse
import json
import resource
import sys
import tempfile
from pathlib import Path
from typing import Any

from measuring import AGL, ROOT, train, watched

EXAMPLE = ROOT / "examples/charts"
AGENT, CONFIG = f"{EXAMPLE}/agent.py:solve", ["--config", EXAMPLE / "settings.yaml"]


def cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def measure(seed: int, folder: Path, flags: list[str]) -> dict[str, Any]:
    watched([sys.executable, EXAMPLE / "draw.py", folder])
    data, run = ["--train", folder / "train.jsonl", "--val", folder / "val.jsonl"], folder / "run"
    before = cpu_seconds()
    done = train(AGENT, run, [*data, *CONFIG, "--seed", seed, *flags], {})
    used, result = cpu_seconds() - before, done.last_json()
    scoring = [*AGL, "eval", AGENT, "--data", folder / "shuffled.jsonl", "--model", run, "--json"]
    return {
        "seed": seed,
        "before": result["before"]["mean_reward"],
        "after": result["after"]["mean_reward"],
        "shuffled": watched([*scoring, *CONFIG, *flags]).last_json()["mean_reward"],
        "minutes": round(done.seconds / 60, 1),
        "cpu_minutes": round(used / 60, 1),
        "peak_gb": done.peak_gb,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to agl.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave the runs here")
    args, rest = parser.parse_known_args()
    for seed in args.seeds:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(args.keep or scratch, str(seed))
            print(json.dumps(measure(seed, folder, rest)), flush=True)
