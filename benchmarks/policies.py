"""Two adapters learn opposite roles from the same words, while a third agent stays frozen."""

import argparse
import asyncio
import json
import re
import tempfile
from pathlib import Path
from statistics import fmean

from measuring import PLAIN_GRPO, SMOL, example_tasks, train

from agl.plugin import read_run

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    device = parser.parse_args().device
    with tempfile.TemporaryDirectory() as scratch:
        run, flags = Path(scratch, "run"), example_tasks("roles", Path(scratch))
        flags += ["--model", SMOL, "--device", device, "--config", "examples/roles/settings.yaml"]
        done = train("examples/roles/agent.py:solve", run, flags, PLAIN_GRPO)
        held_out = [each for each in asyncio.run(read_run(run)) if each.rollout.mode == "val"]
    before, after = (
        [
            (
                each.rollout.task,
                {c.agent: c.attributes["choices"][0]["message"]["content"] for c in each.calls},
            )
            for each in held_out
            if each.rollout.step == step
        ]
        for step in (0, held_out[-1].rollout.step)
    )
    figures = {
        role: [
            fmean(re.findall(r"\d+", said[role]) == [str(task[role])] for task, said in rows)
            for rows in (before, after)
        ]
        for role in ("first", "second")
    }
    same = sum(a["witness"] == b["witness"] for (_, a), (_, b) in zip(before, after, strict=True))
    about = {"tasks": len(after), "witness_unchanged": same, "seconds": round(done.seconds)}
    print(json.dumps(figures | about))
