"""Rollouts an hour with and without `overlap`, when a tool takes as long as the model."""

import argparse
import asyncio
import json
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

from measuring import PLAIN_GRPO, SMOL, example_tasks, train

from agl.plugin import read_run

SETTINGS = {
    "tasks_per_step": 4,
    "group_size": 8,
    "temperature": 0.8,
    "learning_rate": 3e-4,
    "adapters": "openai",
}
SETTINGS |= PLAIN_GRPO | {"concurrency": 512, "val_every": 1000}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--overlap", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, agent = Path(scratch), "benchmarks/overlap_agent.py:solve"
        data = example_tasks("prompt", folder)
        for path in data[1::2]:  # validation is not timed, and need not wait
            rows = [
                json.loads(line) | {"waits": path.stem == "train"}
                for line in path.read_text().splitlines()
            ]
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        flags = ["--model", SMOL, "--device", args.device, "--seed", args.seed]
        train(agent, folder / "probe", flags + data[:2], SETTINGS | {"steps": 3}, TOOL_SECONDS=0)
        calls = [call for each in asyncio.run(read_run(folder / "probe")) for call in each.calls]
        figures: dict[str, Any] = {"model_seconds": fmean(call.end - call.start for call in calls)}
        for name, overlap in (("synchronous", 0), ("overlapped", args.overlap)):
            settings = SETTINGS | {"steps": args.steps, "overlap": overlap}
            done = train(
                agent, folder / name, flags + data, settings, TOOL_SECONDS=figures["model_seconds"]
            )
            ended = asyncio.run(read_run(folder / name))
            used = [
                t
                for t in ended
                if t.rollout.mode == "train" and t.rollout.dropped not in ("stale", "unused")
            ]
            # From the first training call to the start of the last validation.
            start = min(call.start for each in used for call in each.calls)
            end = min(
                c.start
                for t in ended
                if t.rollout.mode == "val" and t.rollout.step
                for c in t.calls
            )
            result = done.last_json()
            figures[name] = {"rollouts_an_hour": round(3600 * len(used) / (end - start))}
            figures[name] |= {
                "held_out": result["after"]["mean_reward"],
                "change": result["change"],
            }
    rates = [figures[name]["rollouts_an_hour"] for name in ("overlapped", "synchronous")]
    print(json.dumps({"speedup": {"overlap": round(rates[0] / rates[1], 2)}} | figures))
