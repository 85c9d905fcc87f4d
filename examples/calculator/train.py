"""Write the example's tasks, and run `agl train` on them. Other options go to `agl train`."""

import argparse
import os
import runpy
import shlex
import sys
from pathlib import Path

HERE = Path(os.path.relpath(Path(__file__).parent))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--data", type=Path, metavar="DIR", help="GSM8K's train and test.jsonl")
    parser.add_argument("--run", type=Path, default="runs/calculator", metavar="DIR")
    parser.add_argument("--held-out", type=int, default=200, metavar="N", help="test questions")
    args, rest = parser.parse_known_args()
    folder = args.run.with_name(f"{args.run.name}-tasks")
    write = runpy.run_path(str(HERE / "../task_files.py"))["write"]
    try:
        write("calculator", folder, args.data, args.held_out)
    except OSError as error:
        parser.exit(2, f"{error.filename}: {error.strerror}\n")
    command = ["agl", "train", f"{HERE / 'agent.py'}:solve", "--run", str(args.run)]
    command += ["--train", str(folder / "train.jsonl"), "--val", str(folder / "val.jsonl")]
    command += ["--config", str(HERE / "settings.yaml"), *rest]
    print(shlex.join(command), file=sys.stderr, flush=True)
    os.execv(sys.executable, [sys.executable, "-m", *command])


if __name__ == "__main__":
    main()
