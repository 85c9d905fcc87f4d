"""The forward passes that many long rollouts take at default settings, when they share nothing."""

import argparse
import asyncio
import time
from typing import Any

import model_speed


async def measure(model: str, args: argparse.Namespace) -> dict[str, Any]:
    calls = [
        model_speed.request(args.tokens - args.reply, args.reply, 1, seed)
        for seed in range(args.rollouts)
    ]
    async with model_speed.started(model, args) as engine:
        before, began = engine._model.runner.forward_passes, time.perf_counter()
        answers = await asyncio.gather(*map(engine.complete, calls))
        assert {each.prompt_tokens + each.completion_tokens for each in answers} == {args.tokens}
        seconds = round(time.perf_counter() - began, 1)
        return {"forward_passes": engine._model.runner.forward_passes - before, "seconds": seconds}


def parser() -> argparse.ArgumentParser:
    parser = model_speed.parser_for(__doc__, "tiny")
    parser.add_argument("--rollouts", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=4000, help="in each, with its reply")
    parser.add_argument("--reply", type=int, default=200)
    return parser


if __name__ == "__main__":
    model_speed.main(parser(), measure)
