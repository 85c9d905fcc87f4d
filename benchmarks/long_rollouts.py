"""Stored bytes and computed tokens, for rollouts of 100 turns against rollouts of 10."""

import argparse
import contextlib
import json
import sqlite3
import subprocess
import tempfile
from pathlib import Path

import transformers
from measuring import AGL, SMOL, model_work, train


def save_shallow_model(folder: Path) -> None:
    """The counts do not depend on the model's depth, and the time does."""
    transformers.utils.logging.set_verbosity_error()
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, num_hidden_layers=1)
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)


def measure(turns: int, folder: Path, device: str) -> dict[str, float]:
    outputs = [f"The tool found row {100 + n}." for n in range(turns - 1)]
    task = {"prompt": "Describe each row that the tool finds.", "reply_tokens": 8}
    (folder / "task.json").write_text(json.dumps([task | {"tool_outputs": outputs}]))
    run, flags = (
        folder / f"run-{turns}",
        ["--train", folder / "task.json", "--model", folder / "model"],
    )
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
        save_shallow_model(Path(scratch, "model"))
        short, long = (measure(turns, Path(scratch), device) for turns in (10, 100))
    ratios = {name: round(long[name] / short[name], 2) for name in short}
    print(json.dumps({"ratio": ratios, "10": short, "100": long}))
