"""GRPO on an open Tinker server: it learns, is killed, is given wrong settings, and resumes."""

import argparse
import asyncio
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import Any

from measuring import AGL, PLAIN_GRPO, ROOT

from agl.plugin import read_run

sys.path.append(str(ROOT / "tests"))
import harness
import services

AGENT = """
def solve(task, llm):
    reply = ask(llm, "Write a story.")
    return sum(letter.isascii() and letter.isalpha() for letter in reply) / 8
"""
SETTINGS = {"engine": "tinker", "lora_rank": 4, "learning_rate": 0.01, "max_tokens": 8}
SETTINGS |= PLAIN_GRPO | {"tasks_per_step": 2, "group_size": 8, "adapters": "[]"}


def saved_steps(run: Path) -> dict[int, str]:
    saved = {}
    for file in run.glob("checkpoints/step-*/tinker.json"):
        with contextlib.suppress(FileNotFoundError):  # the run drops its older ones
            saved[int(file.parent.name.removeprefix("step-"))] = file.read_text()
    return saved


def measure(folder: Path, model: str, url: str, steps: int) -> dict[str, Any]:
    run, env = folder / "run", os.environ | {"TINKER_API_KEY": "tml-local", "TINKER_TELEMETRY": "0"}
    tasks = harness.write_jsonl(folder / "tasks.jsonl", [{"id": n} for n in range(8)])
    train = [*AGL, "train", harness.agent_file(folder, AGENT), "--train", str(tasks)]
    train += [f"--set={key}={value}" for key, value in (SETTINGS | {"steps": steps}).items()]
    train += ["--run", str(run), "--model", model, "--endpoint", url]

    with services.Process(train, folder / "first.log", env=env) as first:
        while max(saved_steps(run), default=0) < steps // 2:
            assert first.process.poll() is None, (folder / "first.log").read_text()
            time.sleep(0.2)
    before, errors = saved_steps(run), {}
    for name, flags, changed in (
        ("bad_key", [], {"TINKER_API_KEY": "wrong"}),
        ("server_down", ["--endpoint", f"http://127.0.0.1:{services.free_port()}"], {}),
    ):
        done = subprocess.run(train + flags, env=env | changed, capture_output=True, text=True)
        assert done.returncode and saved_steps(run) == before, done.stderr
        errors[name] = done.stderr.strip().splitlines()[-1]
    subprocess.run(train, env=env, check=True, stdout=sys.stderr)

    rewards: dict[int, list[float]] = {}
    versions: dict[int, set[int]] = {}
    for each in asyncio.run(read_run(run)):
        for triplet in each.triplets:
            if triplet.reward is not None:
                rewards.setdefault(each.rollout.step, []).append(triplet.reward)
                versions.setdefault(each.rollout.step, set()).add(triplet.policy_version)
    curve = [round(fmean(rewards[step]), 2) for step in sorted(rewards)]
    figures = {"rewards": curve, "killed_after_step": max(before), "errors": errors}
    assert versions == {step: {step - 1} for step in range(1, steps + 1)}, versions
    assert fmean(curve[-3:]) > fmean(curve[:3]) + 0.1, figures
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--server", nargs=2, metavar=("MODEL", "URL"), help="one that is running")
    args = parser.parse_args()
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if not args.server:
            tiny = harness.save_tiny_model(scratch / "model", "llama")
            args.server = tiny, stack.enter_context(services.tinker_server(scratch, tiny)).url
        print(json.dumps(measure(scratch, args.server[0], args.server[1], args.steps), indent=2))
