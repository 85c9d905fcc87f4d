"""The memory that one long reply adds to a training pass, with a vocabulary of 152,000."""

import argparse
import random
import threading
import time
from collections.abc import Awaitable
from pathlib import Path
from typing import Any

import model_speed
import torch

from agl.plugin import Triplet


def resident_bytes() -> int:
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmRSS:")[2].split()[0]) * 1024


async def added_bytes(work: Awaitable[Any], device: str) -> int:
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        await work
        return torch.cuda.max_memory_allocated() - before
    readings, done = [resident_bytes()], threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            readings.append(resident_bytes())

    threading.Thread(target=watch, daemon=True).start()
    try:
        await work
    finally:
        done.set()
    return max(readings) - readings[0]


async def measure(model: str, args: argparse.Namespace) -> dict[str, Any]:
    async with model_speed.started(model, args) as engine:

        def update(tokens: int) -> Awaitable[Any]:
            ids = random.Random(0).choices(range(256), k=100 + tokens)
            return model_speed.step(
                engine, [Triplet(ids[:100], ids[100:])], lambda _, p, __: -p.mean()
            )

        await update(8)
        began = time.perf_counter()
        added = await added_bytes(update(args.tokens), args.device)
        return {"added_gb": round(added / 1e9, 2), "seconds": round(time.perf_counter() - began, 1)}


def parser() -> argparse.ArgumentParser:
    parser = model_speed.parser_for(__doc__, "small-152k-words")
    parser.add_argument("--tokens", type=int, default=16_000, help="in the reply")
    return parser


if __name__ == "__main__":
    model_speed.main(parser(), measure)
