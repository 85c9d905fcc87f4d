"""Stored bytes and computed tokens, for rollouts of 100 turns against rollouts of 10."""

import argparse
import contextlib
import json
import sqlite3
import subprocess
import tempfile
from pathlib import Path

from measuring import AGL, SMOL, model_work, train


def measure(turns: int, folder: Path, device: str) -> dict[str, float]:
    outputs = [f"The tool found row {100 + n}." for n in range(turns - 1)]
    task = {"prompt": "Describe each row that the tool finds.", "reply_tokens": 8}
    (folder / "task.json").write_text(json.dumps([task | {"tool_outputs": outputs}]))
    run, flags = folder / f"run-{turns}", ["--train", folder / "task.json", "--model", SMOL]
    settings = {"steps": 1, "group_size": 2, "adapters": "[]", "kl_probe": 0, "device": device}
    train("benchmarks/step_agent.py:solve", run, flags, settings)
    with contextlib.closing(sqlite3.connect(run / "store.db")) as db:
        (stored,) = db.execute("SELECT sum(length(body)) FROM spans").fetchone()
    metrics = json.loads(subprocess.check_output([*AGL, "status", run, "--json"]))["metrics"]
    computed = {
        "sampling_tokens": model_work(run)[1],
        "training_tokens": metrics["tokens_computed"],
    }
    return {"stored_bytes": stored} | computed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    device = parser.parse_args().device
    with tempfile.TemporaryDirectory() as scratch:
        short, long = (measure(turns, Path(scratch), device) for turns in (10, 100))
    ratios = {name: round(long[name] / short[name], 2) for name in short}
    print(json.dumps({"ratio": ratios, "10": short, "100": long}))
