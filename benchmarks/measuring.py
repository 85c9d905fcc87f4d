"""What the benchmarks share: watching a command, peers' environments, and ratios."""

import contextlib
import json
import os
import re
import runpy
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).resolve().parents[1]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# For comparisons that need the same rollouts in every step.
PLAIN_GRPO = {"refill": 1, "choose_tasks": False, "warmup_steps": 0}
AGL = [sys.executable, "-m", "agl"]
os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}


class Failed(Exception):
    """A command did not end well."""


@dataclass(frozen=True)
class Watched:
    lines: list[tuple[float, str]]
    """All that it printed, and when."""
    seconds: float
    peak_gb: float

    def last_json(self) -> Any:
        return json.loads(next(line for _, line in reversed(self.lines) if line.startswith("{")))

    def step_seconds(self) -> list[float]:
        times = [at for at, line in self.lines if line.startswith("step ")]
        return [end - start for start, end in zip(times, times[1:], strict=False)]  # noqa: RUF007


def resident_bytes(process: psutil.Process) -> int:
    """Of the process and all below it. Pages that they share count more than once."""
    total = 0
    with contextlib.suppress(psutil.NoSuchProcess):
        for member in (process, *process.children(recursive=True)):
            total += member.memory_info().rss
    return total


def watched(command: Sequence[Any], **env: Any) -> Watched:
    started, peak, lines = time.monotonic(), 0, []
    with subprocess.Popen(
        list(map(str, command)),
        cwd=ROOT,
        env=os.environ | {name: str(value) for name, value in env.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        timed = ((time.monotonic(), line) for line in process.stdout or ())
        (reader := threading.Thread(target=lines.extend, args=[timed])).start()
        while process.poll() is None:
            peak = max(peak, resident_bytes(psutil.Process(process.pid)))
            time.sleep(0.2)
        reader.join()
    if process.returncode:
        raise Failed("".join(line for _, line in lines[-25:]))
    return Watched(lines, time.monotonic() - started, round(peak / 1e9, 2))


@contextlib.contextmanager
def checked_out(commit: str) -> Iterator[tuple[Path, dict[str, str]]]:
    """A commit's tree, and the environment in which its packages come before the installed ones."""
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        sources = (*Path(folder).glob("*/src"), *Path(folder).glob("*/*/src"))
        yield Path(folder), {"PYTHONPATH": os.pathsep.join(map(str, sources))}


def train(
    agent: str, run: Path, flags: Sequence[Any], settings: dict[str, Any], **env: Any
) -> Watched:
    sets = [f"--set={key}={value}" for key, value in settings.items()]
    return watched([*AGL, "train", agent, "--run", run, "--json", *flags, *sets], **env)


def example_tasks(name: str, folder: Path) -> list[Any]:
    """Writes them, and returns the flags that name them."""
    runpy.run_path(str(ROOT / "examples/task_files.py"))["write"](name, folder)
    return ["--train", folder / "train.jsonl", "--val", folder / "val.jsonl"]


def model_work(run: Path) -> tuple[float, int]:
    """The torch engine's seconds in the model, and the tokens that it read to sample."""
    log = (run / "run.log").read_text(encoding="utf-8")
    seconds, tokens = re.findall(r"The model worked for (\S+) s, and read (\d+)", log)[-1]
    return float(seconds), int(tokens)


def peer(name: str, *requirements: str, python: str = sys.executable, torch: str = "") -> Path:
    """The interpreter of a peer's own environment, which is built on first use."""
    folder, uv = ROOT / ".envs" / name, [sys.executable, "-m", "uv", "--quiet"]
    if not (folder / "installed").exists():
        subprocess.run([*uv, "venv", "--clear", "--python", python, folder], check=True)
        if torch:  # by pip, whose settings may choose its build
            pip = [sys.executable, "-m", "pip", "--python", folder, "install", "-q", "--no-deps"]
            subprocess.run([*pip, "--no-compile", torch], check=True)
        wanted = filter(None, (*requirements, torch))
        subprocess.run([*uv, "pip", "install", "--python", folder, *wanted], check=True)
        (folder / "installed").touch()
    return folder / "bin/python"


def spread(ratios: Sequence[float]) -> dict[str, float]:
    values = (statistics.median(ratios), min(ratios), max(ratios))
    return dict(zip(("median", "low", "high"), (round(v, 2) for v in values), strict=True))


def report(cases: dict[str, dict[str, Any]], as_json: bool) -> None:
    """Each case has its `ratio`, from `spread`."""
    if as_json:
        speedup = {name: case["ratio"]["median"] for name, case in cases.items()}
        return print(json.dumps({"speedup": speedup, "cases": cases}))
    for name, case in cases.items():
        details = ", ".join(f"{key} {value}" for key, value in case.items() if key != "ratio")
        print("{}: {median}x ({low} to {high}); {}".format(name, details, **case["ratio"]))
