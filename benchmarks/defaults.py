"""Trains on seven tasks with the default settings, and reports each gain with its interval.

A job that has ended is not run again, and one that was stopped resumes. A `--trial` may change
settings. It is scored on a part of its training data, and never sees a task that is reported on.
"""

import argparse
import contextlib
import json
import random
import runpy
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from measuring import AGL, ROOT, SMOL, Failed, watched

from agl.plugin import load_plugin

GRANITE = "ibm-granite/granite-4.0-350m"
EXAMPLES = ROOT / "examples"
UNSEEN_DATABASES = 30
Tasks = list[dict[str, Any]]


@dataclass
class Job:
    model: str
    agent: list[Any]
    train: Tasks
    reported: Tasks
    by: str | None = None
    unseen: Tasks = field(default_factory=list)
    """More tasks to report on, after training."""


def example(name: str, folder: Path, data: Path | None = None) -> list[Tasks]:
    runpy.run_path(str(EXAMPLES / "task_files.py"))["write"](name, folder, data, 400)
    files = (folder / "train.jsonl", folder / "val.jsonl")
    return [list(map(json.loads, file.read_text(encoding="utf-8").splitlines())) for file in files]


def spider(data: Path) -> Job:
    sys.path.append(str(EXAMPLES / "sql"))
    train, dev = runpy.run_path(str(EXAMPLES / "sql/sql_tasks.py"))["read_spider"](data)
    names = random.Random(0).sample(sorted({task["database"] for task in train}), UNSEEN_DATABASES)
    unseen = [task for name in names for task in [t for t in train if t["database"] == name][:40:2]]
    train = [task for task in train if task["database"] not in names]
    return Job(GRANITE, [f"{EXAMPLES}/sql/sql_agent.py:solve"], train, dev, "database", unseen)


def reasoning_gym(name: str, model: str) -> Job:
    tasks = load_plugin("environment", "reasoning-gym")(name, {}).tasks
    return Job(model, ["--env", f"reasoning-gym:{name}"], tasks("train"), tasks("val"))


@contextlib.contextmanager
def shop(folder: Path) -> Iterator[Job]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, EXAMPLES / "shop/server.py", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None and not listens(port):
                time.sleep(0.2)
            agent = ["--env", f"mcp:http://127.0.0.1:{port}/mcp"]
            agent += ["--reward", f"{EXAMPLES}/shop/reward.py:score"]
            agent += ["--config", EXAMPLES / "shop/settings.yaml"]
            train, val = example("shop", folder)
            yield Job(GRANITE, agent, train, val)
        finally:
            server.terminate()


def listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


GYM = {"chain_sum": SMOL, "spell_backward": GRANITE, "letter_counting": SMOL}
NAMES = ("spider", "gsm8k", "retrieval", "shop", *GYM)


def job_named(name: str, data: Path, folder: Path) -> contextlib.AbstractContextManager[Job]:
    if name == "shop":
        return shop(folder)
    if name in ("gsm8k", "retrieval"):
        own, source = ("calculator", data / name) if name == "gsm8k" else (name, None)
        train, val = example(own, folder, source)
        job = Job(GRANITE, [f"{EXAMPLES / own}/agent.py:solve"], train, val)
    else:
        job = spider(data / name) if name == "spider" else reasoning_gym(name, GYM[name])
    return contextlib.nullcontext(job)


def written(path: Path, tasks: Tasks) -> Path:
    path.write_text("".join(f"{json.dumps(task)}\n" for task in tasks), encoding="utf-8")
    return path


def measure(job: Job, folder: Path, args: argparse.Namespace) -> dict[str, Any]:
    run, by = folder / "run", ["--by", job.by] if job.by else []
    flags = ["--train", written(folder / "train.jsonl", job.train), "--model", job.model, *by]
    flags += [] if args.trial else ["--val", written(folder / "val.jsonl", job.reported)]
    flags += ["--minutes", args.minutes, "--seed", args.seed, *(f"--set={s}" for s in args.set)]
    done = watched([*AGL, "train", *job.agent, *flags, "--run", run, "--json"])
    result, status = done.last_json(), watched([*AGL, "status", run, "--json"]).last_json()
    found = {name: round(result[name]["mean_reward"], 3) for name in ("before", "after")}
    found |= {"change": result["change"], "steps": result["step"], "peak_gb": done.peak_gb}
    found |= {"minutes": round(status["metrics"]["elapsed_seconds"] / 60, 1)}
    found |= {"diagnosis": [each["name"] for each in status["diagnosis"]]}
    found |= {"why_no_gain": [each["name"] for each in result["why_no_gain"]]}
    found |= {"constant_answer": result["constant"]}
    if job.unseen and not args.trial:
        flags = ["--data", written(folder / "unseen.jsonl", job.unseen), "--baseline", job.model]
        scored = watched([*AGL, "eval", *job.agent, *flags, "--model", run, *by, "--json"])
        found["change_on_unseen"] = scored.last_json()["change"]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, help=", ".join(NAMES))
    parser.add_argument("--data", type=Path, required=True, help="holds spider/ and gsm8k/")
    parser.add_argument("--minutes", type=float, default=10, help="for each job")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--trial", metavar="NAME")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--out", type=Path, default=Path("runs/defaults"))
    args = parser.parse_args()
    if unknown := set(args.names) - set(NAMES):
        parser.error(f"no task {min(unknown)}: choose from {', '.join(NAMES)}")
    if args.set and not args.trial:
        parser.error("--set needs --trial: the reported tasks get only the defaults")
    for name in args.names:
        label = f"{args.trial or 'reported'}/{name}-{args.minutes:g}m-seed{args.seed}"
        (folder := args.out.resolve() / label).mkdir(parents=True, exist_ok=True)
        if not (saved := folder / "result.json").exists():
            try:
                with job_named(name, args.data.resolve(), folder) as job:
                    saved.write_text(json.dumps(measure(job, folder, args)))
            except Failed as error:  # the other jobs still run
                print(label, "failed:", error, flush=True)
                continue
        print(label, saved.read_text(), flush=True)


if __name__ == "__main__":
    main()
