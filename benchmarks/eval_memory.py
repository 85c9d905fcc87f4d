"""The peak memory of `agl eval` and its runner together, on many long rollouts."""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import Any

import psutil

import agl


def solve(task: dict[str, Any], llm: agl.LLM) -> float:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    headers = {"Authorization": f"Bearer {llm.api_key}", "Content-Type": "application/json"}
    messages: list[dict[str, Any]] = []
    for turn in range(task["turns"]):
        messages.append({"role": "user", "content": f"{turn:04d}" * (task["characters"] // 4)})
        body = json.dumps({"messages": messages}).encode()
        with opener.open(
            urllib.request.Request(f"{llm.base_url}/chat/completions", body, headers)
        ) as reply:
            messages.append(json.load(reply)["choices"][0]["message"])
    return 1.0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=1000)
    parser.add_argument("--turns", type=int, default=100)
    parser.add_argument("--characters", type=int, default=400, help="that each turn adds")
    args, started, peak, own_peak = parser.parse_args(), time.monotonic(), 0, 0
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "tasks.jsonl")
        task = {"turns": args.turns, "characters": args.characters}
        data.write_text(f"{json.dumps(task)}\n" * args.tasks)
        command = [sys.executable, "-m", "agl", "eval", f"{__file__}:solve", f"--data={data}"]
        command += ["--model=m", "--set=engine=scripted", "--set=adapters=", "--json"]
        trainer = psutil.Popen([*command, f"--set=max_calls={args.turns}"], stdout=subprocess.PIPE)
        while trainer.poll() is None:
            with contextlib.suppress(psutil.Error):
                sizes = [each.memory_info().rss for each in (trainer, *trainer.children(True))]
                peak, own_peak = max(peak, sum(sizes)), max(own_peak, sizes[0])
            time.sleep(0.2)
        result = {"succeeded": json.load(trainer.stdout)["succeeded"]}
    result |= {"peak_mb": peak // 10**6, "trainer_mb": own_peak // 10**6}
    print(json.dumps(result | {"seconds": round(time.monotonic() - started)}))
