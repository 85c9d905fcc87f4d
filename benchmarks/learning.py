"""Each algorithm on one agent file and one task: held-out gain, time and memory, as JSONL."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from measuring import PLAIN_GRPO, SMOL, example_tasks, train

WEIGHTS = {
    "steps": 8,
    "tasks_per_step": 4,
    "group_size": 8,
    "learning_rate": 3e-4,
    "temperature": 0.8,
}
SETTINGS: dict[str, dict[str, Any]] = dict.fromkeys(("grpo", "ppo", "dpo", "sft"), WEIGHTS)
SETTINGS |= dict.fromkeys(("grpo", "dpo"), WEIGHTS | PLAIN_GRPO)
# It needs verl's environment and a Ray cluster. verl trains all weights, hence the lower rate.
SETTINGS["verl"] = WEIGHTS | {"learning_rate": 2e-5, "max_prompt_tokens": 256, "adapters": "[]"}
SETTINGS["apo"] = {"max_rollouts": 160, "race_tasks": 16, "critic_tokens": 48}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithms", nargs="*", default=[n for n in SETTINGS if n != "verl"])
    parser.add_argument("--device", default="auto")
    parser.add_argument("--keep", type=Path, help="a folder to leave the runs in")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.keep or Path(scratch)).resolve()
        flags = [*example_tasks("prompt", folder), "--model", SMOL, "--device", args.device]
        for name in args.algorithms:
            settings = {"algorithm": name, "adapters": "openai", "val_every": 100} | SETTINGS[name]
            done = train("examples/prompt/agent.py:locate", folder / name, flags, settings)
            result = done.last_json()
            scores = {when: result[when]["mean_reward"] for when in ("before", "after")}
            costs = {"seconds": round(done.seconds), "peak_gb": done.peak_gb}
            print(json.dumps({"algorithm": name} | scores | result["change"] | costs), flush=True)
