"""Writes an example's tasks: python examples/task_files.py NAME FOLDER [--data DIR]"""

import argparse
import json
import random
import runpy
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
NAMES = sorted(path.parent.name for path in HERE.glob("*/tasks.py"))
Tasks = list[dict[str, Any]]


def write(
    name: str, folder: Path, data: Path | None = None, most_held_out: int | None = None
) -> None:
    """The example's `generate` gives all tasks, and a fifth, up to 100, is held out."""
    source = runpy.run_path(str(HERE / name / "tasks.py"))
    if data and "read" not in source:
        raise SystemExit(f"the {name} example reads no --data")
    if data:
        train, val = source["read"](data)
    else:
        distinct = {json.dumps(task): task for task in source["generate"](random.Random(0))}
        tasks: Tasks = random.Random(0).sample(list(distinct.values()), len(distinct))
        held_out = min(100, len(tasks) // 5)
        train, val = tasks[held_out:], tasks[:held_out]
    folder.mkdir(parents=True, exist_ok=True)
    for part, rows in (("train", train), ("val", val[:most_held_out])):
        text = "".join(json.dumps(row) + "\n" for row in rows)
        (folder / f"{part}.jsonl").write_text(text, encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=NAMES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--data", type=Path, help="a public dataset, in place of generated tasks")
    try:
        write(**vars(parser.parse_args()))
    except OSError as error:
        parser.error(f"{error.filename}: {error.strerror}")
