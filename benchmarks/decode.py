"""A decoding step against its limit: the larger of reading the weights and the multiplies."""

import argparse
import time
from statistics import median
from typing import Any

import model_speed
import torch
import transformers

from agl.plugin import find_device


async def step_seconds(engine: Any, rows: int, seed: int, args: argparse.Namespace) -> float:
    """Of a whole call, through the engine's public side, on a prompt that is cached."""
    await engine.complete(model_speed.request(args.prompt, 1, 1, seed))
    began = time.perf_counter()
    answer = await engine.complete(model_speed.request(args.prompt, args.steps, rows, seed))
    assert (answer.prompt_tokens, answer.completion_tokens) == (args.prompt, rows * args.steps)
    return (time.perf_counter() - began) / args.steps


def read_seconds(weights: int, args: argparse.Namespace) -> float:
    size = weights * getattr(torch, args.dtype).itemsize // 4
    numbers = torch.ones(size, device=find_device(args.device).setup())
    return model_speed.fastest(numbers.sum, 5)


async def measure(model: str, args: argparse.Namespace) -> dict[str, Any]:
    config = transformers.AutoConfig.from_pretrained(model)
    weights = config.num_hidden_layers * sum(a * b for a, b in model_speed.linear_shapes(config))
    weights += config.vocab_size * config.hidden_size
    steps, reads, rates = {}, [], []
    async with model_speed.started(model, args) as engine:
        for rows in args.rows:
            times = []
            for seed in range(rows * args.rounds, (rows + 1) * args.rounds):
                times.append(await step_seconds(engine, rows, seed, args))
                reads.append(read_seconds(weights, args))
                rates.append(model_speed.multiply_rate(args, config))
            steps[rows] = median(times)
    read, rate = median(reads), median(rates)
    multiplies = {rows: 2 * weights * rows / rate for rows in steps}
    return {
        "share_of_limit": {n: round(max(read, multiplies[n]) / steps[n], 3) for n in steps},
        "step_ms": {rows: round(1e3 * seconds, 2) for rows, seconds in steps.items()},
        "multiplies_ms": {rows: round(1e3 * seconds, 2) for rows, seconds in multiplies.items()},
        "read_weights_ms": round(1e3 * read, 2),
    }


def parser() -> argparse.ArgumentParser:
    parser = model_speed.parser_for(__doc__, "smollm2-135m")
    parser.add_argument("--rows", type=int, nargs="+", default=[8, 48])
    parser.add_argument("--prompt", type=int, default=400, help="its tokens")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--rounds", type=int, default=5)
    return parser


if __name__ == "__main__":
    model_speed.main(parser(), measure)
