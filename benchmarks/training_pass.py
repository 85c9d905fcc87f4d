"""The training pass: its share of the machine's matrix-multiply rate."""

import argparse
import random
import time
from statistics import median
from typing import Any

import model_speed
import transformers

from agl.plugin import Triplet


def batch(lengths: list[int], vocabulary: int) -> list[Triplet]:
    """No two share a token, and a tenth of each is its reply."""
    rows = [random.Random(n).choices(range(vocabulary), k=size) for n, size in enumerate(lengths)]
    return [Triplet(row[: -len(row) // 10], row[-len(row) // 10 :]) for row in rows]


def operations(triplets: list[Triplet], config: Any) -> float:
    """Those that the gradient needs. A frozen weight takes two products, and LoRA's three."""
    width = config.hidden_size
    a_token = sum(4 * a * b + 6 * 16 * (a + b) for a, b in model_speed.linear_shapes(config))
    # After the last layer's attention, only the replies' tokens matter.
    unread = sum(4 * a * b + 6 * 16 * (a + b) for a, b in model_speed.linear_shapes(config)[3:])
    total = 0.0
    for each in triplets:
        tokens = len(each.prompt_ids) + len(each.response_ids) - 1
        total += config.num_hidden_layers * tokens * (a_token + 6 * tokens * width)
        total += 4 * len(each.response_ids) * width * config.vocab_size
        total -= (len(each.prompt_ids) - 1) * unread
    return total


async def measure(model: str, args: argparse.Namespace) -> dict[str, Any]:
    config = transformers.AutoConfig.from_pretrained(model)
    triplets, rates, peaks = batch([args.tokens] * args.rows, config.vocab_size), [], []
    async with model_speed.started(model, args) as engine:
        for _ in range(1 + args.rounds):
            began = time.perf_counter()
            await model_speed.step(engine, triplets, lambda _, logprobs, __: -logprobs.mean())
            rates.append(operations(triplets, config) / (time.perf_counter() - began))
            peaks.append(model_speed.multiply_rate(args, config))
    rate, peak = median(rates[1:]), median(peaks)
    figures = {"gflops": round(rate / 1e9), "best_gflops": round(peak / 1e9)}
    tokens = args.tokens * args.rows * rate / operations(triplets, config)
    figures["tokens_a_second"] = round(tokens)
    return figures | {"share": round(rate / peak, 3)}


def parser() -> argparse.ArgumentParser:
    parser = model_speed.parser_for(__doc__, "smollm2-135m")
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=250, help="in each row")
    parser.add_argument("--rounds", type=int, default=5)
    return parser


if __name__ == "__main__":
    model_speed.main(parser(), measure)
