"""Score against minutes of training on Spider, for four ways to train. Repeat it to resume.

Prints a line of JSON for each point, and draws all the points that the folder holds.
"""

import argparse
import asyncio
import json
import random
import runpy
import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from measuring import AGL, PLAIN_GRPO, ROOT, watched

from agl._reports.scores import change
from agl.plugin import StoredRun, read_run, return_of

sys.path.insert(0, str(EXAMPLE := ROOT / "examples/sql"))
read_spider = runpy.run_path(str(EXAMPLE / "sql_tasks.py"))["read_spider"]

Task = dict[str, Any]
AGENT = [f"{EXAMPLE / 'sql_agent.py'}:solve", "--config", ROOT / "benchmarks/spider_tuned.yaml"]
REFERENCE = {"reference": f"{EXAMPLE / 'sql_tasks.py'}:reference"}
PLAIN = PLAIN_GRPO | {"tasks_per_step": 8, "group_size": 8}
PLAIN |= {"advantages": "grpo", "learning_rate": 1e-4, "lr_schedule": "constant"}
# For each: its label, what it changes in spider_tuned.yaml, and the steps that are scored.
RECIPES: dict[str, tuple[str, dict[str, Any], list[int]]] = {
    "rewards": ("GRPO with refill", {}, [10]),
    "reference": (
        "reference, then GRPO with refill",
        REFERENCE | {"reference_steps": 30},
        [30, 38],
    ),
    "sft": ("SFT alone", REFERENCE | {"reference_steps": 60}, [60]),
    "plain": ("plain GRPO", PLAIN | {"temperature": 0.8, "neighbours": 1}, [24]),
}


def tuning_split(tasks: list[Task]) -> tuple[list[Task], list[Task]]:
    """Holds out 240 questions on 20 of the training databases, to choose settings on."""
    databases = sorted({task["database"] for task in tasks})
    random.Random(0).shuffle(databases)
    held = [task for task in tasks if task["database"] in databases[:20]]
    chosen = sorted(random.Random(0).sample(range(len(held)), 240))
    return [t for t in tasks if t["database"] in databases[20:]], [held[index] for index in chosen]


def rewards_of(name: str, folder: Path, flags: list[Any]) -> list[float | None]:
    if not (saved := folder / f"{name}.scores.json").exists():
        data, run = folder / "val.jsonl", folder / f"{name}-eval"
        watched([*AGL, "eval", *AGENT, "--data", data, "--run", run, *flags])
        latest = {each.rollout.group: each.rollout for each in asyncio.run(read_run(run))}
        saved.write_text(json.dumps([return_of(latest[row]) for row in sorted(latest)]))
    return json.loads(saved.read_text())


async def spent(run: Path, step: int) -> dict[str, float]:
    async with StoredRun.open(run) as stored:
        history = [m for at, m in (await stored.store.metrics(stored.id)).items() if at <= step]
    sampling, training, wasted, tokens = (
        sum(metrics.get(name, 0) for metrics in history)
        for name in ("rollout_seconds", "update_seconds", "wasted_tokens", "response_tokens")
    )
    return {"minutes": (sampling + training) / 60, "wasted": wasted / max(tokens, 1)}


def measure(recipe: str, seed: int, folder: Path, flags: list[str]) -> list[dict[str, Any]]:
    (_, settings, steps), run = RECIPES[recipe], folder / f"{recipe}-{seed}"
    sets = [f"--set={key}={value}" for key, value in (settings | {"steps": steps[-1]}).items()]
    data = ["--train", folder / "train.jsonl", "--seed", seed]
    peak = watched([*AGL, "train", *AGENT, "--run", run, *data, *sets, *flags]).peak_gb
    start = before = rewards_of("start", folder, flags)
    points = []
    for step in steps:
        scores = rewards_of(f"{run.name}-{step}", folder, ["--model", f"{run}@{step}", *flags])
        gain, since = change(start, scores), change(before, scores)
        assert gain and since
        point = {"recipe": recipe, "seed": seed, "step": step, "peak_gb": peak}
        point |= {"gain": vars(gain), "since_last_point": vars(since)}
        points.append(point | asyncio.run(spent(run, step)))
        before = scores
    return points


def draw(folder: Path, picture: Path) -> None:
    start = [each or 0 for each in json.loads((folder / "start.scores.json").read_text())]
    base, axes = (
        100 * sum(start) / len(start),
        (figure := Figure((7, 4), layout="tight")).subplots(),
    )
    for colour, (recipe, (label, *_)) in enumerate(RECIPES.items()):
        for number, path in enumerate(sorted(folder.glob(f"{recipe}-*.points.json"))):
            points = json.loads(path.read_text())
            axes.errorbar(
                [0, *(point["minutes"] for point in points)],
                [base, *(base + 100 * point["gain"]["difference"] for point in points)],
                [0, *(50 * (point["gain"]["high"] - point["gain"]["low"]) for point in points)],
                fmt=f"C{colour}o-",
                elinewidth=0.7,
                capsize=3,
                label=None if number else label,
            )
    axes.set(xlabel="minutes of training", ylabel="held-out accuracy (%)")
    axes.legend(frameon=False)
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to agl.")
    parser.add_argument("--data", type=Path, required=True, help="Spider, in its official layout")
    parser.add_argument("--recipes", nargs="*", choices=list(RECIPES), default=list(RECIPES))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--tune", action="store_true", help="score on training databases, not dev")
    parser.add_argument("--folder", type=Path, default=Path("runs/curves"))
    args, rest = parser.parse_known_args()
    (folder := args.folder.resolve() / ("tune" if args.tune else "dev")).mkdir(
        parents=True, exist_ok=True
    )
    splits = read_spider(args.data.resolve())
    for name, tasks in zip(
        ("train", "val"), tuning_split(splits[0]) if args.tune else splits, strict=True
    ):
        (folder / f"{name}.jsonl").write_text("".join(f"{json.dumps(task)}\n" for task in tasks))
    for seed in args.seeds:
        for recipe in args.recipes:
            if not (saved := folder / f"{recipe}-{seed}.points.json").exists():
                saved.write_text(json.dumps(measure(recipe, seed, folder, rest)))
            print(*map(json.dumps, json.loads(saved.read_text())), sep="\n", flush=True)
    draw(folder, folder / "score-by-minutes.png")
