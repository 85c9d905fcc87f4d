"""Write the example's tasks, and run `agl train` on them. Other options go to `agl train`."""

import argparse
import json
import os
import shlex
import sys
from pathlib import Path

from sql_tasks import generate, read_spider, write_if_changed

HERE = Path(os.path.relpath(Path(__file__).parent))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--data", type=Path, metavar="DIR", help="Spider, in its official layout")
    parser.add_argument("--run", metavar="DIR", help="default: runs/demo or runs/spider")
    parser.add_argument("--reference", action="store_true", help="imitate the gold queries first")
    args, rest = parser.parse_known_args(arguments)
    if args.reference:
        rest = [f"--set=reference={HERE / 'sql_tasks.py'}:reference", *rest]
    name = "spider" if args.data else "demo"
    run = Path(args.run or f"runs/{name}")
    folder = run.parent / f"{name}-tasks"
    folder.mkdir(parents=True, exist_ok=True)
    try:
        splits = read_spider(args.data) if args.data else generate(folder)
    except ValueError as error:
        parser.exit(2, f"{error}\n")
    command = ["agl", "train", f"{HERE / 'sql_agent.py'}:solve", "--run", str(run)]
    for split, tasks in zip(("train", "val"), splits, strict=True):
        path = folder / f"{split}.jsonl"
        write_if_changed(path, "".join(f"{json.dumps(task)}\n" for task in tasks).encode())
        command += [f"--{split}", str(path)]
    command += ["--config", str(HERE / f"{name}.yaml"), *rest]
    print(shlex.join(command), file=sys.stderr, flush=True)
    os.execv(sys.executable, [sys.executable, "-m", *command])


if __name__ == "__main__":
    main()
