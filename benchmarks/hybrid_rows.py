"""The time for a group of replies from a small Qwen3.5, whose recurrent layers take no tree."""

import argparse
import sys
import time
from statistics import median
from typing import Any

import model_speed


async def measure(model: str, args: argparse.Namespace) -> dict[str, Any]:
    times = []
    async with model_speed.started(model, args) as engine:
        await engine.complete(model_speed.request(args.prompt, 2, 1, 0))
        for seed in range(1, args.rounds + 1):
            began = time.perf_counter()
            answer = await engine.complete(
                model_speed.request(args.prompt, args.reply, args.rows, seed)
            )
            times.append(time.perf_counter() - began)
            assert answer.completion_tokens == args.rows * args.reply
    figures = {"seconds": round(median(times), 2)}
    if args.against:
        from measuring import checked_out, watched

        names = ("device", "dtype", "shape", "rows", "prompt", "reply", "rounds")
        flags = [f"--{name}={getattr(args, name)}" for name in names]
        with checked_out(args.against) as (_, env):
            theirs = watched(
                [sys.executable, __file__, "--json", "--against=", *flags], **env
            ).last_json()
        figures["against_seconds"] = theirs["seconds"]
        figures["speedup"] = round(theirs["seconds"] / figures["seconds"], 2)
    return figures


def parser() -> argparse.ArgumentParser:
    parser = model_speed.parser_for(__doc__, "small-qwen3.5")
    parser.add_argument("--rows", type=int, default=16)
    parser.add_argument("--prompt", type=int, default=400, help="its tokens")
    parser.add_argument("--reply", type=int, default=40)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--against", default=model_speed.FIRST_RELEASE, help="a commit, or ''")
    return parser


if __name__ == "__main__":
    model_speed.main(parser(), measure)
