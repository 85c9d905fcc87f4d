"""Sampling a GRPO step's groups: the torch engine against vLLM's CPU server, in turn."""

import argparse
import asyncio
import random
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import model_speed
import step_cases
import vllm_server
from measuring import SMOL, report, spread

from agl.plugin import TokenRequest

GROUP = 8


async def compare(engine: Any, url: str, case: str, args: argparse.Namespace) -> dict[str, Any]:
    prompt_tokens, reply_tokens, _ = step_cases.CASES[case]
    draws = random.Random(case)

    async def ours(prompts: list[list[int]], tokens: int) -> list[list[int]]:
        calls = (engine.sampler.sample(TokenRequest(each, tokens, n=GROUP)) for each in prompts)
        return [sample.ids for group in await asyncio.gather(*calls) for sample in group]

    async def theirs(prompts: list[list[int]], tokens: int) -> list[list[int]]:
        return vllm_server.sample(url, prompts, GROUP, tokens)

    rates: dict[Any, list[float]] = {ours: [], theirs: []}
    for tokens in (2, *[reply_tokens] * args.rounds):  # the first round warms both up
        # New prompts in each round, so that neither side has them cached.
        prompts = [draws.choices(range(100, 9000), k=prompt_tokens) for _ in range(args.groups)]
        for side, own in rates.items():
            began = time.perf_counter()
            count = sum(map(len, await side(prompts, tokens)))
            own.append(count / (time.perf_counter() - began))
            assert count == args.groups * GROUP * tokens
    agl, vllm = (own[1:] for own in rates.values())
    return {
        "ratio": spread([a / b for a, b in zip(agl, vllm, strict=True)]),
        "agl_tokens_a_second": round(median(agl)),
        "vllm_tokens_a_second": round(median(vllm)),
    }


async def measure(model: Path, args: argparse.Namespace) -> dict[str, dict[str, Any]]:
    with vllm_server.serving(model, args) as url:
        async with model_speed.started(str(model), args) as engine:
            return {case: await compare(engine, url, case, args) for case in args.cases}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["single_turn", "long_reply"])
    parser.add_argument("--groups", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    parser.set_defaults(device="cpu", dtype="float32", compile=True)
    vllm_server.add_flags(parser)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        step_cases.endless_model(SMOL, Path(folder))
        report(asyncio.run(measure(Path(folder), args)), args.json)
