"""Draws bar charts and writes questions on them: python examples/charts/draw.py FOLDER"""

import argparse
import json
import random
from collections.abc import Iterator
from pathlib import Path

from PIL import Image, ImageDraw

COLORS = ("red", "green", "blue", "yellow", "purple")
Bars = list[tuple[str, int]]
Task = dict[str, str]


def draw(bars: Bars, path: Path) -> None:
    image = Image.new("RGB", (512, 512), "white")
    pen = ImageDraw.Draw(image)
    for place, (color, height) in enumerate(bars):
        pen.rectangle((64 + 86 * place, 472 - 48 * height, 128 + 86 * place, 472), fill=color)
    pen.line((48, 16, 48, 472, 500, 472), fill="black", width=3)
    image.save(path)


def questions(bars: Bars) -> Iterator[tuple[str, str]]:
    """Without the chart, each color is as likely an answer as the others."""
    for which, pick in (("tallest", max), ("shortest", min)):
        color, _ = pick(bars, key=lambda bar: bar[1])
        yield f"What color is the {which} bar? Answer in one word.", color


def write(folder: Path, train: int, held_out: int, seed: int) -> None:
    """`shuffled.jsonl` has the held-out questions, each with another task's chart."""
    draws, tasks = random.Random(seed), list[list[Task]]()
    charts: list[Bars] = []
    (folder / "charts").mkdir(parents=True, exist_ok=True)
    while len(charts) < held_out + train:
        bars: Bars = list(
            zip(draws.sample(COLORS, 5), draws.sample(range(1, 10, 2), 5), strict=True)
        )
        if bars not in charts:
            charts.append(bars)
            draw(bars, folder / (name := f"charts/{len(charts)}.png"))
            asked = questions(bars)
            tasks.append([{"chart": name, "question": q, "answer": a} for q, a in asked])
    val, rest = (
        [task for own in part for task in own] for part in (tasks[:held_out], tasks[held_out:])
    )
    shuffled = [
        task | {"chart": draws.choice([t["chart"] for t in val if t["chart"] != task["chart"]])}
        for task in val
    ]
    for name, rows in (("train", rest), ("val", val), ("shuffled", shuffled)):
        text = "".join(json.dumps(row) + "\n" for row in rows)
        (folder / f"{name}.jsonl").write_text(text, encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--train", type=int, default=120, metavar="N", help="charts to train on")
    parser.add_argument("--held-out", type=int, default=100, metavar="N", help="charts to test on")
    parser.add_argument("--seed", type=int, default=0)
    if (args := parser.parse_args()).held_out < 2 or not 0 < args.train + args.held_out <= 10_000:
        parser.error("hold out two charts or more, and draw at most 10,000")
    write(**vars(args))
