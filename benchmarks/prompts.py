"""APO against GEPA: one model as agent and critic, the same tasks, and the same rollouts."""

import argparse
import itertools
import json
import subprocess
import tempfile
from pathlib import Path

from measuring import AGL, SMOL, example_tasks, train

SETTINGS = {"max_rollouts": 160, "race_tasks": 16, "critic_tokens": 48, "adapters": "openai"}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--tasks", nargs="+", default=["route", "locate"])
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        flags = [*example_tasks("prompt", Path(scratch)), "--model", args.model]
        for seed, task, name in itertools.product(args.seeds, args.tasks, ("apo", "gepa")):
            run, about = Path(scratch, f"{task}-{name}-{seed}"), {"algorithm": name, "seed": seed}
            settings = SETTINGS | about | {"device": args.device, "val_every": 1000}
            done = train(f"examples/prompt/agent.py:{task}", run, flags, settings)
            status = json.loads(subprocess.check_output([*AGL, "status", run, "--json"]))
            scores = {when: done.last_json()[when]["mean_reward"] for when in ("before", "after")}
            spent = {
                "rollouts": status["metrics"]["rollouts_spent"],
                "seconds": round(done.seconds),
            }
            print(json.dumps({"task": task} | about | scores | spent), flush=True)
